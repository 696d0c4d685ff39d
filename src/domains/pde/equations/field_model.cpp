#include "domains/pde/equations/field_model.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include "core/text.h"
#include "domains/pde/equations/built_in.h"

namespace palmette::pde {
namespace {

constexpr double kMostPredictions = 1e8;

at::Tensor axis_of(const Geometry& geometry, int64_t axis, int64_t count) {
  return at::linspace(geometry.lower[axis], geometry.upper[axis], count, at::kDouble);
}

}  // namespace

std::vector<OptionInfo> operator_network_options() {
  std::vector<OptionInfo> all = nn::network_options();
  all.push_back(count_option("basis", 32, "Functions that the trunk gives the branch to mix.", 1, 4096));
  return all;
}

FieldNetwork field_network(const Space& space, const Options& model, int order, const at::Tensor& sensed, uint64_t seed,
                           const at::TensorOptions& like) {
  require(model.text("kind") != "conv", "model.kind is conv, which only classifies images");

  FieldNetwork network{
      .embedding = std::make_shared<nn::Embedding>(
          space.geometry().centre().flatten(), space.geometry().half_sides().flatten(), space.periodic, model, seed),
      .fields = std::ssize(space.fields),
      .unknowns = space.unknowns,
      .like = like,
      .centres = at::zeros({std::ssize(space.fields)}, at::kDouble),
      .sizes = at::ones({std::ssize(space.fields) + std::ssize(space.unknowns)}, at::kDouble)};
  nn::Architecture a = nn::architecture_of(model, network.embedding->features(), network.fields, order);
  if (sensed.defined()) {
    const double spread = sensed.std(/*unbiased=*/false).item<double>();
    network.sensor_embedding = std::make_shared<nn::Embedding>(
        sensed.mean().expand({sensed.size(1)}), at::full({sensed.size(1)}, spread > 0 ? 4 * spread : 1, at::kDouble),
        std::vector<int64_t>(), Options("model", nn::network_options(), {}), seed);
    nn::Architecture branch = a;
    branch.inputs = sensed.size(1);
    branch.outputs = network.fields * (model.integer("basis") + 1);
    branch.prefix = "branch.";
    network.branch = std::make_shared<nn::PointNetwork>(branch);
    a.outputs = model.integer("basis");
    a.prefix = "trunk.";
  }
  network.trunk = std::make_shared<nn::PointNetwork>(a);
  return network;
}

NamedState buffers_of(const FieldNetwork& network) {
  NamedState all = network.embedding->state("inputs.");
  all.insert({{"outputs.centre", network.centres}, {"outputs.scale", network.sizes}});
  if (network.branch) all.merge(network.sensor_embedding->state("sensors."));
  return all;
}

at::Tensor evaluate(const FieldNetwork& network, const at::Tensor& weights, const Expressions& formulas,
                    const PointSet& set, const Functions& functions) {
  constexpr int64_t kMostPoints = 1 << 16;
  const auto term = std::make_shared<Term>(std::vector<std::string>(formulas.size()), formulas, 1);
  std::vector<at::Tensor> parts;
  for (int64_t first = 0; first < set.size(); first += kMostPoints)
    parts.push_back(
        Collocation(network, {{term, set.slice(first, first + kMostPoints)}}, functions).formulas(weights)[0]);
  return at::cat(parts, 2);
}

at::Tensor evaluate(const Space& space, const training::StoredModel& stored, int order, at::Device device,
                    const Expressions& formulas, const PointSet& set, const Functions& functions) {
  FieldNetwork network = field_network(space, stored.model(operator_network_options()), order, functions.sensed, 0,
                                       at::device(device).dtype(at::kDouble));
  NamedState buffers = buffers_of(network);
  if (stored.version() == 1)
    std::erase_if(buffers, [](const auto& item) { return item.first.starts_with("outputs."); });
  stored.restore(buffers);
  if (io::value_or(stored.facts(), "built_in", false)) network.forms = built_in_forms(space, stored.task());
  return evaluate(network, stored.weights(network.layout()).to(device), formulas, set, functions);
}

Attachments stored_attachments(const training::StoredModel& stored) {
  return {.table =
              [&](const std::string& name, const std::vector<std::string>& /*arguments*/) {
                const auto own = io::reading(
                    "the model", [&] { return stored.facts().at("tables").at(name).get<std::vector<std::string>>(); });
                return Tabulated{own, Spline::from_stored(stored.tensor("tables." + name), std::ssize(own), 1),
                                 io::member(stored.facts(), "logarithmic").contains(name)};
              },
          .mesh =
              [&](const std::string& name) {
                const at::Tensor& x = stored.tensor("meshes." + name);
                require(x.scalar_type() == at::kDouble && x.dim() == 3 && x.size(0) > 0 && x.size(1) == x.size(2) &&
                            (x.size(1) == 2 || x.size(1) == 3) && x.isfinite().all().item<bool>(),
                        "the stored mesh '{}' is damaged", name);
                return io::Surface{x};
              }};
}

View::View(const Space& space) {
  const Geometry& geometry = space.geometry();
  const int64_t shown = std::min<int64_t>(2, space.dimensions()), side = shown == 1 ? 257 : 129;
  std::vector<at::Tensor> lines;
  std::vector<std::string> held;
  for (int64_t axis = 0; axis < space.dimensions(); ++axis) {
    const std::string& name = space.scope.coordinates[axis];
    lines.push_back(axis_of(geometry, axis, side));
    if (axis < shown) {
      axes.push_back(axis);
      blank_.axes.push_back(name);
      blank_.ranges.insert(blank_.ranges.end(), {geometry.lower[axis], geometry.upper[axis]});
    } else {
      lines.back() = lines.back().narrow(0, name == "t" ? side - 1 : side / 2, 1);
      held.push_back(fmt::format("{} = {:.4g}", name, lines.back().item<double>()));
    }
  }
  set = {Geometry::grid(lines)};
  blank_.title = held.empty() ? "" : fmt::format(", at {}", fmt::join(held, ", "));
  blank_.values = at::zeros({set.size()}, at::kDouble)
                      .masked_fill_(~geometry.contains(set.points), NAN)
                      .view(std::vector(shown, side));
}

training::Picture View::picture(const std::string& title, const at::Tensor& values) const {
  return {title + blank_.title, blank_.axes, blank_.ranges, blank_.values + values.reshape(blank_.values.sizes())};
}

training::Prediction points_of(const Space& space, const training::Query& query) {
  training::Prediction answer{.names = space.scope.coordinates, .coordinates = space.dimensions()};
  std::vector<std::string> free = answer.names;
  for (const auto& [name, value] : query.at)
    require(std::erase(free, name) > 0, "--at: there is no coordinate '{}', only {}", name,
            fmt::join(answer.names, ", "));
  require(query.points.has_value() != !query.grid.empty() || (free.empty() && !query.points),
          "give either --points FILE or --grid N");
  require(query.grid.size() <= 1 || query.grid.size() == free.size(), "--grid has {} sizes for the {} coordinates {}",
          query.grid.size(), free.size(), fmt::join(free, ", "));
  require(!query.points || !free.empty(), "--at holds every coordinate, so --points would have no effect");
  const at::Tensor listed = query.points ? query.points->columns(free, std::ssize(free)) : at::Tensor();
  std::vector<at::Tensor> lines;
  double total = 1;
  for (int64_t axis = 0, column = 0; axis < space.dimensions(); ++axis) {
    if (const auto held = query.at.find(answer.names[axis]); held != query.at.end()) {
      lines.push_back(at::full({listed.defined() ? listed.size(0) : 1}, held->second, at::kDouble));
    } else if (listed.defined()) {
      lines.push_back(listed.select(1, column++));
    } else {
      const int64_t count = query.grid[query.grid.size() > 1 ? column++ : 0];
      total *= static_cast<double>(count);
      require(count >= 2 && total <= kMostPredictions,
              "a grid needs at least 2 points a side, and at most {:.0f} in all", kMostPredictions);
      training::require_prediction_memory(total * static_cast<double>(space.dimensions() + std::ssize(space.fields)),
                                          "Lower --grid.");
      lines.push_back(axis_of(space.geometry(), axis, count));
    }
    if (!listed.defined()) answer.grid.push_back(lines.back().numel());
  }
  answer.values = listed.defined() ? at::stack(lines, 1) : Geometry::grid(lines).t();
  return answer;
}

training::Prediction predict_fields(
    const Space& space, const Functions& functions, const training::Query& query,
    const std::function<at::Tensor(const Expressions&, const PointSet&, int order)>& evaluated) {
  training::Prediction answer = points_of(space, query);
  Expressions formulas;
  int order = 0;
  std::vector<std::string> texts = space.fields;
  texts.insert(texts.end(), query.formulas.begin(), query.formulas.end());
  for (const std::string& text : texts) {
    const Statement statement = parse_statement(text, space.scope, "--evaluate");
    require(!statement.place, "--evaluate takes no 'on'");
    for (const Symbol& symbol : symbols_in(formulas.emplace_back(statement.residual()))) {
      require(symbol.index < kFirstRandomSymbol, "--evaluate cannot use random coefficients");
      order = std::max(order, ops::order_of(symbol.derivative));
    }
  }
  require(static_cast<double>(answer.values.size(0)) * static_cast<double>(functions.size()) <= kMostPredictions,
          "that is more than {:.0f} predictions", kMostPredictions);
  training::require_prediction_memory(
      static_cast<double>(answer.values.size(0) * functions.size() * (space.dimensions() + std::ssize(texts))),
      "Lower --grid, or give fewer points or functions at a time.");
  const at::Tensor points = answer.values.t().contiguous(), values = evaluated(formulas, {points}, order);
  if (const auto beyond = space.geometry().is_beyond(points).sum().item<int64_t>(); beyond > 0)
    answer.warning = fmt::format("the values at {} outside task.domain are extrapolated, and may be far off",
                                 counted(beyond, "point"));
  if (!answer.grid.empty()) values.masked_fill_(~space.geometry().contains(points), NAN);
  std::vector<at::Tensor> columns = {answer.values.repeat({functions.size(), 1}), values.flatten(1).t()};
  if (functions.sensed.defined()) {
    answer.names.emplace_back("function");
    columns.insert(columns.begin() + 1,
                   at::arange(functions.size(), at::kDouble).repeat_interleave(points.size(1)).unsqueeze(1));
  }
  answer.names.insert(answer.names.end(), texts.begin(), texts.end());
  answer.values = at::cat(columns, 1);
  return answer;
}

}  // namespace palmette::pde

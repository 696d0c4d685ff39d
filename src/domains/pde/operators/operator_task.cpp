// The task "operator": a DeepONet from input functions v to fields, fitted to data, to equations, or to both.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/ranges.h>

#include "core/random.h"
#include "core/text.h"
#include "domains/pde/equations/field_kind.h"
#include "domains/pde/equations/field_task.h"
#include "domains/pde/operators/fourier_operator.h"

namespace palmette::pde {
namespace {

constexpr int64_t kMostCoefficients = 2000;

std::vector<OptionInfo> operator_options() {
  return training::concatenated(
      {equation_options(),
       {text_option("input", "A formula for v, with random coefficients normal(k)."),
        count_option("functions", 256, "How many to draw for training.", 1, 1e6),
        count_option("sensors", 100, "At which the branch reads v.", 2, 1e5),
        file_option("inputs", "Or a file of v at the sensors, [functions, sensors]."),
        file_option("locations", "A file of the points at which the outputs are given, [locations, coordinates]."),
        file_option("outputs", "A file of the outputs, [functions, locations], or with fields as a third axis."),
        real_option("validation_fraction", 0.2, "The share of the file's functions to hold out.", 1e-9, 0.99),
        training::overlap_option()},
       io::Reading::keys(true)});
}

Options operator_section(const TaskSetup& setup) {
  return training::section("task", operator_options(), setup, field_tables());
}

std::vector<OptionInfo> model_options() {
  std::vector<OptionInfo> all = training::concatenated({operator_network_options(), fourier_options()});
  std::ranges::find(all, "kind", &OptionInfo::name)->choices.emplace_back(kFourierKind);
  return all;
}

bool is_fourier(const Settings& config, const Settings& defaults = {}) {
  return Options("model", model_options(), config, defaults).text("kind") == kFourierKind;
}

/// v, or the means to define it.
Scope input_scope(bool drawn, const std::shared_ptr<int64_t>& coefficients) {
  Scope scope;
  if (!drawn) scope.names["v"] = symbol({Symbol::Kind::kSampled, kInputSymbol});
  if (!drawn) return scope;
  scope.makers["normal"] = [=](const std::vector<double>& k) {
    require(k.size() == 1 && k[0] == std::floor(k[0]) && k[0] >= 0 && k[0] < kMostCoefficients,
            "normal takes one whole number in [0, {})", kMostCoefficients);
    *coefficients = std::max(*coefficients, static_cast<int64_t>(k[0]) + 1);
    return symbol({Symbol::Kind::kGiven, kFirstRandomSymbol + static_cast<int64_t>(k[0])});
  };
  return scope;
}

/// An even grid over the coordinates that v depends on.
PointSet sensors_of(const Space& space, int64_t count) {
  const Expression v = space.scope.names.at("v");
  require(!v->fitted, "task.input cannot depend on what is being solved for");
  const std::set<Symbol> used = symbols_in(v);
  const auto varying = std::ranges::count(used, Symbol::Kind::kCoordinate, &Symbol::kind);
  require(varying < std::ssize(used), "task.input has no random coefficient, such as normal(1), so it is one function");
  const int64_t side =
      varying > 0 ? std::max<int64_t>(2, std::llround(std::pow(count, 1 / static_cast<double>(varying)))) : 1;
  std::vector<at::Tensor> lines;
  lines.reserve(space.dimensions());
  for (int64_t axis = 0; axis < space.dimensions(); ++axis) {
    lines.push_back(at::linspace(space.geometry().lower[axis], space.geometry().upper[axis],
                                 used.contains({Symbol::Kind::kCoordinate, axis}) ? side : 1, at::kDouble));
  }
  return {Geometry::grid(lines)};
}

Functions along_first_axis(const Space& space, const at::Tensor& sensed) {
  return {.sensed = sensed.to(at::kDouble), .low = space.geometry().lower[0], .high = space.geometry().upper[0]};
}

class OperatorTask final : public FieldTask {
 public:
  explicit OperatorTask(const TaskSetup& setup) : FieldTask(setup) {
    take_domain_from_mesh(operator_section(setup));
    const Options task = operator_section(setup_);
    require(task.text("input").empty() != task.text("inputs").empty(),
            "[task] needs either a formula 'input' or a file 'inputs'");
    task.text("input").empty() ? read_functions(task) : draw_functions(task);
    facts_["sensors"] = training_.sensed.size(1);
    begin(training::section("model", operator_network_options(), setup));
  }

 private:
  void draw_functions(const Options& task) {
    for (const char* key : {"locations", "outputs", "validation_fraction"})
      task.forbid(key, "task.input draws the functions");
    require(!items_of(task, "equation").empty(),
            "[task] needs an equation, such as \"u_x = v\", or \"u = ...\" to fit a formula");
    const auto coefficients = std::make_shared<int64_t>(0);
    const Space& space = read(task, input_scope(true, coefficients));
    const PointSet sensors = sensors_of(space, task.integer("sensors"));
    facts_["v_on_a_line"] = (sensors.points.slice(0, 1).diff(1, 1) == 0).all().item<bool>();
    std::ignore = space.formulas_by_field(items_of(task, "exact"), "task.exact");  // It may name further coefficients.
    const auto draw = [&](int64_t count, uint64_t seed) {
      require(static_cast<double>(count) * static_cast<double>(sensors.size()) <= 5e8,
              "task.functions times task.sensors is over 5e8");
      Functions drawn{.coefficients = at::randn({count, *coefficients}, at::make_generator<at::CPUGeneratorImpl>(seed),
                                                at::kDouble)};
      drawn.sensed = Evaluator()(space.scope.names.at("v"), [&](const Symbol& s) { return drawn.lookup(s, sensors); })
                         .expand({count, sensors.size()})
                         .contiguous();
      require(drawn.sensed.isfinite().all().item<bool>(), "task.input is not finite at every sensor");
      return drawn;
    };
    training_ = draw(task.integer("functions"), Random(setup_.seed).next());
    held_out_ = draw(256, 0xF4E5);
  }

  /// An archive that holds the inputs may hold the rest.
  at::Tensor companion(const Options& task, const io::ArrayFile& inputs, const std::string& name) {
    if (!task.text(name).empty()) return open(task, name).array({name}).to(at::kDouble);
    return inputs.has(name) ? inputs.array({name}).to(at::kDouble) : at::Tensor();
  }

  /// It has no numbers if there are none.
  io::Table locations_of(const Options& task, const io::ArrayFile& inputs) {
    at::Tensor all;
    if (task.text("locations").empty()) {
      all = companion(task, inputs, "locations");
    } else {
      const io::ArrayFile file = open(task, "locations", io::table_with({"x", "y", "z", "t"}));
      if (file.is_table()) return file.table();
      all = file.array({"locations"}).to(at::kDouble);
    }
    return {.origin = "task.locations",
            .numbers = all.defined() ? all.reshape({at::atleast_1d(all).size(0), -1}) : all};
  }

  /// Without a domain, it is the box around the locations.
  Options with_domain(const Options& task, io::Table& locations) {
    if (!members_of(task, "domain").empty() || !locations.numbers.defined()) return task;
    const int64_t count = locations.numbers.size(1);
    require(count <= 4, "task.locations has {} columns, and there are at most four coordinates", count);
    const bool lettered = !locations.names.empty() && std::ranges::all_of(locations.names, [](const std::string& name) {
      return name.size() == 1;
    });
    locations.names.resize(count);
    for (int64_t axis = 0; axis < count; ++axis) {
      locations.names[axis] = lettered ? lower_case(locations.names[axis]) : std::string(1, "xyzt"[axis]);
      const auto [least, most] = at::aminmax(locations.column(axis));
      setup_.defaults["task.domain." + locations.names[axis]] =
          fmt::format("{}\n{}", least.item<double>(), most.item<double>());
    }
    return operator_section(setup_);
  }

  void read_functions(const Options& task) {
    for (const char* key : {"functions", "sensors"}) task.forbid(key, "task.inputs has the functions");
    const io::ArrayFile file = open(task, "inputs");
    const at::Tensor sensed = file.array({"inputs"});
    io::Table locations = locations_of(task, file);
    const at::Tensor outputs = companion(task, file, "outputs");
    require(sensed.dim() >= 2, "task.inputs is {}, and must be [functions, sensors]", sensed.sizes().vec());
    require(locations.numbers.defined() == outputs.defined(), "task.locations and task.outputs come together");
    require(outputs.defined() || !items_of(task, "equation").empty(),
            "[task] needs outputs and locations, or an equation");
    require(sensed.dim() == 2 || items_of(task, "equation").empty(),
            "an equation needs sensors along one coordinate, and task.inputs is {}", sensed.sizes().vec());

    const Space& space = read(with_domain(task, locations), input_scope(false, nullptr));
    Functions all = along_first_axis(space, sensed.flatten(1));
    if (outputs.defined())
      all.outputs = add_data(space, space.points_in(locations, space.dimensions()), outputs, all.size());
    facts_["v_on_a_line"] = sensed.dim() == 2 && (space.dimensions() == 1 || !items_of(task, "equation").empty());
    const auto [kept, held] = split(all.sensed, task);
    training_ = all.chosen(kept);
    held_out_ = all.chosen(held);
  }

  at::Tensor add_data(const Space& space, const at::Tensor& locations, const at::Tensor& outputs, int64_t functions) {
    const std::array shape = {functions, locations.size(1), std::ssize(space.fields)};

    require(outputs.dim() >= 2 && outputs.size(0) == functions && outputs.numel() == c10::multiply_integers(shape) &&
                (shape[2] == 1 || outputs.size(-1) == shape[2]),
            "task.outputs is {}, but task.inputs has {} functions, task.locations {} locations, and task.fields {}",
            outputs.sizes().vec(), shape[0], shape[1], shape[2]);
    const PointSet set =
        PointSet{locations, {}, at::arange(shape[1])}.chosen(at::tensor(Random(setup_.seed).permutation(shape[1])));
    Truth& truth = truth_.emplace(Truth{.set = set});
    std::vector<std::string> names;
    Expressions misfits;
    for (int64_t i = 0; i < shape[2]; ++i) {
      names.push_back("measured_" + space.fields[i]);
      truth.values.push_back(symbol({Symbol::Kind::kGiven, kFirstOutputSymbol + i}));
      misfits.push_back(call("-", {symbol({Symbol::Kind::kField, i}), truth.values.back()}));
    }
    measured_.push_back({std::make_shared<Term>(names, misfits, 1), set});
    return outputs.reshape(shape);
  }
};

training::Prediction predict_operator(const training::StoredModel& stored, const training::Query& query) {
  if (const Options model = stored.model(model_options()); model.text("kind") == kFourierKind)
    return predict_fourier_operator(stored, model, query);
  const auto sensors = io::value_or<int64_t>(stored.facts(), "sensors", 1);
  require(query.inputs.defined(),
          "an operator needs --inputs FILE, with a function's values at the {} sensors in each row", sensors);
  const at::Tensor sensed =
      query.inputs.numel() == sensors ? query.inputs.reshape({1, -1}) : at::atleast_2d(query.inputs).flatten(1);
  require(sensed.size(1) == sensors, "--inputs is {}, and the operator has {} sensors", query.inputs.sizes().vec(),
          sensors);
  const Options task = stored.task();
  Space space(task, input_scope(!items_of(task, "input").empty(), std::make_shared<int64_t>()),
              stored_attachments(stored));
  space.scope.names.erase("v");
  if (io::value_or(stored.facts(), "v_on_a_line", false)) space.scope.names.merge(input_scope(false, nullptr).names);
  const Functions functions = along_first_axis(space, sensed);
  return predict_fields(space, functions, query, [&](const Expressions& formulas, const PointSet& set, int order) {
    return evaluate(space, stored, order, query.device, formulas, set, functions);
  });
}

Settings operator_recipe(const Settings& config, const std::string& optimizer) {
  training::FlatRecipe recipe(config, optimizer);
  if (recipe.stepping.name == "adagrad" || training::is_adagrad(recipe.stepping.name))
    recipe.add(recipe.stepping.section, {{"lr", "0.02"}});
  if (is_fourier(config)) add_fourier_defaults(recipe);
  add_field_defaults(recipe, config);
  recipe.add("task", {{"points", "96"}, {"boundary_points", "48"}, {"boundary_weight", "1"}});
  recipe.add("model", {{"layers", "2"}});
  return recipe.finished();
}

training::DomainTaskKind operator_kind() {
  training::DomainTaskKind kind = field_kind(
      "operator", "A DeepONet or a Fourier operator from input functions to fields, fitted to data or equations.");
  kind.make = [](const TaskSetup& setup) -> std::unique_ptr<Task> {
    if (!is_fourier(setup.settings, setup.defaults)) return std::make_unique<OperatorTask>(setup);
    return make_fourier_operator(setup, operator_section, training::section("model", model_options(), setup));
  };
  kind.task_options = operator_options();
  kind.model_options = model_options();
  kind.optimizer = [](const Settings& config) {
    return config.contains("train.batch") || is_fourier(config) ? "soap" : "lbfgs";
  };
  kind.defaults = operator_recipe;
  kind.predict = predict_operator;
  return kind;
}

const bool kOperatorRegistered = training::register_task(operator_kind());

}  // namespace
}  // namespace palmette::pde

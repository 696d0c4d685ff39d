#include "domains/pde/equations/field_task.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <fmt/ranges.h>
#include <ranges>
#include "core/progress.h"
#include "core/random.h"
#include "core/text.h"
#include "domains/pde/equations/built_in.h"
#include "domains/pde/equations/well_posed.h"
#include "io/sha256.h"

namespace palmette::pde {
namespace {

constexpr uint64_t kFreshSeed = 0xF4E5;  // The same for every run, so that runs can be compared.
constexpr int64_t kCandidates = 8;       // For each point that is kept.
constexpr int64_t kTurns = 4;            // Adaptive draws that renew every point between them.
constexpr double kLastDraw = 0.8;        // Of the budget. New points raise the error for a while.

double norm_of(const at::Tensor& x) { return x.norm().item<double>(); }

/// The largest of the values in each cell of a coarse grid over the view's axes.
training::Picture binned(training::Picture picture, const View& view, const PointSet& set, const at::Tensor& values) {
  const auto dimensions = static_cast<double>(view.axes.size());
  const auto side = std::clamp<int64_t>(std::llround(std::pow(set.size() / 3, 1 / dimensions)), 2, 128);
  at::Tensor cell = at::zeros({set.size()}, at::kLong);
  for (const int64_t axis : view.axes) {
    const double low = picture.ranges[2 * axis],
                 density = static_cast<double>(side) / (picture.ranges[2 * axis + 1] - low);
    cell = cell * side + ((set.points[axis] - low) * density).to(at::kLong).clamp(0, side - 1);
  }
  picture.values = at::full(std::vector(view.axes.size(), side), NAN, at::kDouble);
  picture.values.view({-1}).scatter_reduce_(0, cell, values, "amax", /*include_self=*/false);
  return picture;
}

}  // namespace

Attachments FieldTask::attachments(const Options& task) {
  const auto table = [this, task](const std::string& name, const std::vector<std::string>& arguments) {
    if (tables_.contains(name)) return tables_.at(name);
    std::vector<std::string> names = arguments;
    names.push_back(name);
    io::Table own = open(task, "tables." + name, io::table_with(names)).table();
    own.reserved = names;
    const std::string kind = task.text("interpolation");
    const std::optional<int> degree = kind == "auto" ? std::nullopt : std::optional(kind == "linear" ? 1 : 3);
    facts_["tables"][name] = (tables_[name] = Tabulated::read(own, name, arguments, degree)).arguments;
    if (tables_[name].logarithmic) facts_["logarithmic"][name] = true;
    return tables_.at(name);
  };
  const auto mesh = [this, task](const std::string& name) {
    if (meshes_.contains(name)) return meshes_.at(name);
    const std::string key = "task.meshes." + name;
    io::Input input = io::reading(key, [&] { return io::Input(setup_.base_of(key) / task.text("meshes." + name)); });
    const std::string bytes = input.read_all(io::kLargestMesh);
    note_hash(key, io::sha256(io::sha256(bytes)));
    const io::Surface& own = meshes_[name] = io::parse_surface(bytes, input.name());
    std::vector<std::string> ranges;
    for (const at::Tensor& x : own.facets.unbind(2))
      ranges.push_back(fmt::format("[{:.6g}, {:.6g}]", x.min().item<double>(), x.max().item<double>()));
    emit(setup_.sink, Event::Kind::kNote,
         fmt::format("{}: {} within {}{}{}", input.name(), counted(own.facets.size(0), "facet"),
                     fmt::join(ranges, " x "), own.groups.empty() ? "" : "; it names ",
                     fmt::join(own.groups | std::views::keys, ", ")));
    return own;
  };
  return {table, mesh};
}

void FieldTask::take_domain_from_mesh(const Options& task) {
  const std::map<std::string, std::string> domain = members_of(task, "domain");
  if (domain.size() > domain.count("t")) return;
  std::array<std::vector<double>, 3> ends;
  for (const auto& [name, file] : members_of(task, "meshes")) {
    for (size_t axis = 0; const at::Tensor& x : attachments(task).mesh(name).facets.unbind(2)) {
      std::vector<double>& own = ends.at(axis);
      own.insert(own.end(), {x.min().item<double>(), x.max().item<double>()});
      setup_.defaults[std::string("task.domain.") + "xyz"[axis++]] =
          fmt::format("{}\n{}", std::ranges::min(own), std::ranges::max(own));
    }
  }
}

NamedState FieldTask::attached_tensors() const {
  NamedState all;
  for (const auto& [name, table] : tables_) all["tables." + name] = table.spline.stored();
  for (const auto& [name, mesh] : meshes_) all["meshes." + name] = mesh.facets;
  return all;
}

NamedState FieldTask::stored_tensors() const {
  NamedState all = FlatTask::stored_tensors();
  all.merge(attached_tensors());
  return all;
}

const Space& FieldTask::read(const Options& task, Scope first) {
  parts_ = std::make_shared<Parts>(task, std::move(first), attachments(task));
  equations().refuse_empty_places(!setup_.resumes);
  if (!setup_.resumes) {
    refuse_hidden_jumps(space());
    refuse_unmatched_sides(space());
  }
  return space();
}

at::Tensor FieldTask::values(const Expressions& formulas, const PointSet& set, const Functions& functions) const {
  return evaluate(network_, weights_, formulas, set, functions);
}

void FieldTask::choose_scales() {
  const Equations::Sites all = sites(space().geometry().interior(256, 0), 256, 0);
  const Functions few = training_.chosen(at::arange(std::min<int64_t>(training_.size(), 64)));
  scales_ = balanced_scales(space(), all, !equations().empty(), few);
  if (!parts_->task.flag("scale")) return;
  const Scales used = rounded(scales_);
  network_.centres = at::tensor(used.centres, at::kDouble);
  network_.sizes = at::tensor(used.sizes, at::kDouble);
  for (const Collocation::Site& site : all) {
    scaled_[site.term] = scaled_term(space(), site, site.term == equations().interior(), used, few);
    if (site.cheaper) scaled_[site.cheaper] = scaled_term(space(), {site.cheaper, site.set}, true, used, few);
  }
}

void FieldTask::check_symbols() const {
  const auto& [task, space, equations] = *parts_;
  std::set<Symbol> used = equations.symbols();
  for (const Collocation::Site& site : measured_) {
    for (const Term::Partial& partial : site.term->partials) used.insert(partial.by);
  }
  const auto is_used = [&](Symbol::Kind kind, size_t index) {
    return std::ranges::any_of(used, [&](const Symbol& s) { return s.kind == kind && std::cmp_equal(s.index, index); });
  };
  for (size_t i = 0; i < space.fields.size(); ++i)
    require(is_used(Symbol::Kind::kField, i), "the field '{}' is in no equation", space.fields[i]);
  for (size_t i = 0; i < space.unknowns.size(); ++i)
    require(is_used(Symbol::Kind::kUnknown, i), "task.unknowns.{} is in no equation", space.unknowns[i]);
  if (equations.empty()) {
    for (const char* key : {"points", "resample_every", "coarse_equation"})
      task.forbid(key, "there is no task.equation");
  }
  if (equations.empty() || task.integer("resample_every") == 0) task.forbid("adaptive", "task.resample_every is 0");
  const Options method("optimizer", {text_option("hierarchy", "")}, setup_.settings, setup_.defaults);
  if (lower_case(method.text("hierarchy")).find("loss") == std::string::npos)
    task.forbid("coarse_equation", "optimizer.hierarchy does not have 'loss'");
  const int64_t time = space.dimensions() - 1;
  const bool evolves = space.has_time() && std::ranges::count(space.periodic, time) == 0 &&
                       std::ranges::any_of(used, [&](const Symbol& s) { return s.derivative[time] > 0; });
  const bool bounded = std::ssize(space.periodic) < space.dimensions() && equations.order() > 0;
  if (measured_.empty() && (evolves ? !equations.has_time_conditions() : bounded && !equations.has_conditions()))
    emit(setup_.sink, Event::Kind::kWarning,
         fmt::format("there is no task.{}, so the solution may be one of many", evolves ? "initial" : "boundary"));
}

void FieldTask::require_tables_cover(const at::Tensor& point, const std::string& term) const {
  const std::vector<std::string>& coordinates = space().scope.coordinates;
  for (const auto& [name, table] : tables_) {
    for (size_t i = 0; i < table.arguments.size(); ++i) {
      const int64_t axis = std::ranges::find(coordinates, table.arguments[i]) - coordinates.begin();
      if (axis == point.numel()) continue;
      const auto [low, high] = table.range(i);
      require(point[axis].item<double>() >= low && point[axis].item<double>() <= high,
              "'{}' has no value at {}, and task.tables.{} has {} only from {:.6g} to {:.6g}", term,
              space().describe(point), name, table.arguments[i], table.spline.axes[i].breaks.front(),
              table.spline.axes[i].breaks.back());
    }
  }
}

PointSet FieldTask::spread_points() const {
  const Geometry& geometry = space().geometry();
  std::vector<at::Tensor> all = {geometry.interior(4096, 0).points, geometry.boundary(256, 0, nullptr).points};
  if (space().has_time()) all.push_back(geometry.at_time(geometry.lower.back(), 256, 0).points);
  return {at::cat(all, 1)};
}

std::string FieldTask::beyond_tables() const {
  for (const auto& [name, table] : tables_) {
    for (size_t i = 0; i < table.arguments.size(); ++i) {
      const int64_t field = std::ranges::find(space().fields, table.arguments[i]) - space().fields.begin();
      if (field == std::ssize(space().fields)) continue;
      const at::Tensor found = values({symbol({Symbol::Kind::kField, field})}, spread_points(), held_out_);
      const auto least = found.min().item<double>(), most = found.max().item<double>();
      const std::vector<double>& ends = table.spline.axes[i].breaks;
      const double slack = std::min(0.02 * (ends.back() - ends.front()), 0.02 * (most - least) + 1e-3 * std::abs(most));
      if (least >= ends.front() - slack && most <= ends.back() + slack) continue;
      return fmt::format("{0} goes from {1:.4g} to {2:.4g}, and task.tables.{3} has {0} only from {4:.6g} to {5:.6g}",
                         table.arguments[i], least, most, name, ends.front(), ends.back());
    }
  }
  return "";
}

void FieldTask::check_units_of_tables() const {
  for (const auto& [name, table] : tables_) {
    for (size_t i = 0; i < table.arguments.size(); ++i) {
      const int64_t axis =
          std::ranges::find(space().scope.coordinates, table.arguments[i]) - space().scope.coordinates.begin();
      const std::vector<double>& ends = table.spline.axes[i].breaks;
      if (axis == space().dimensions()) continue;
      const double low = space().geometry().lower[axis], high = space().geometry().upper[axis];
      const double ratio = (ends.back() - ends.front()) / (high - low);
      if (ratio < 9.5) continue;
      const std::string text = fmt::format(
          "task.tables.{} has {} from {:.6g} to {:.6g}, and task.domain only from {:.6g} to {:.6g}. Is it in other "
          "units?",
          name, table.arguments[i], ends.front(), ends.back(), low, high);
      // A run may well take a day from a long record, but then that day has several values.
      const bool is_a_record = axis >= space().scope.space() &&
                               std::ranges::count_if(ends, [&](double x) { return x > low && x < high; }) > 3;
      require(ratio < 20 || is_a_record || setup_.resumes,
              "{} If so, convert that column. If not, leave out the rows far beyond the domain.", text);
      emit(setup_.sink, Event::Kind::kWarning, text);
    }
  }
}

void FieldTask::check_start(const Equations::Sites& all) const {
  const std::vector<at::Tensor> found = Collocation(network_, all, training_).formulas(weights_);
  for (size_t s = 0; s < all.size(); ++s) {
    const at::Tensor bad = found[s].isfinite().logical_not().nonzero();
    if (bad.numel() == 0) continue;
    require_tables_cover(all[s].set.points.select(1, bad[0][2].item<int64_t>()),
                         all[s].term->names[bad[0][0].item<int64_t>()]);
    refuse(
        "'{}' is not finite at {}, before any training. At first every field is near 0, of either sign; for one that "
        "is positive, solve for w with constants.u = \"exp(w)\" and fields = \"w\".",
        all[s].term->names[bad[0][0].item<int64_t>()],
        parts_->space.describe(all[s].set.points.select(1, bad[0][2].item<int64_t>())));
  }
}

void FieldTask::begin(const Options& model) {
  const auto& [task, space, equations] = *parts_;
  check_symbols();
  check_units_of_tables();
  network_ = field_network(space, model, equations.order(), training_.sensed, setup_.seed, like());
  choose_scales();
  if (task.values().contains("build_in") && task.flag("build_in")) {
    network_.forms = built_in_forms(space, task);
    facts_["built_in"] = true;
  }
  buffers_ = buffers_of(network_);
  model_version_ = 2;
  std::vector<at::Tensor> first = {network_.trunk->first_weights(setup_.seed),
                                   at::tensor(space.guesses, at::kDouble) / network_.sizes.slice(0, network_.fields)};
  if (network_.branch) first.insert(first.begin() + 1, network_.branch->first_weights(~setup_.seed));
  start({task, model}, network_.layout(), at::cat(first));

  const int64_t fresh =
      network_.branch ? task.integer("points") : std::clamp<int64_t>(2 * task.integer("points"), 4096, 1 << 17);
  const PointSet inside = space.geometry().interior(fresh, kFreshSeed);
  fresh_sites_ = sites(inside, task.integer("boundary_points"), kFreshSeed);
  fresh_ = std::make_shared<Collocation>(network_, fresh_sites_, held_out_);
  if (const std::vector<std::string> exact = items_of(task, "exact"); !exact.empty()) {
    require(!truth_, "task.exact would have no effect: the error is measured against the file");
    truth_ = {space.formulas_by_field(exact, "task.exact"), inside, true};
    require(compared(*truth_, inside, held_out_).isfinite().all().item<bool>(), "task.exact is not finite everywhere");
  }
  draw_ = at::zeros({}, at::kLong);
  points_ = draw_points(draw_seed(), false);
  check_start(sites({points_}, task.integer("boundary_points"), setup_.seed));
}

Equations::Sites FieldTask::sites(const PointSet& inside, int64_t boundary_points, uint64_t seed) const {
  Equations::Sites all = parts_->equations.sites(inside, boundary_points, seed);
  all.insert(all.end(), measured_.begin(), measured_.end());
  for (Collocation::Site& site : all) {
    for (TermPtr* term : {&site.term, &site.cheaper}) *term = scaled_.contains(*term) ? scaled_.at(*term) : *term;
  }
  return all;
}

// Wu, Zhu, Tan, Kartha and Lu 2023: the density is |r|^k / mean(|r|^k) + 1.
at::Tensor FieldTask::draw_points(uint64_t seed, bool adaptive) const {
  const int64_t count = parts_->task.integer("points");
  const PointSet pool = parts_->space.geometry().interior(count * (adaptive ? kCandidates : 1), seed);
  require(pool.size() >= count, "task.region is too small a part of task.domain");
  if (!adaptive) return pool.points;
  const Functions few = training_.chosen(at::arange(std::min<int64_t>(training_.size(), 32)));
  const at::Tensor residuals = values(fresh_sites_[0].term->residuals, pool, few);
  const at::Tensor powers =
      residuals.square().sum(at::IntArrayRef{0, 1}).nan_to_num(0, 0).pow(parts_->task.real("adaptive") / 2);
  const at::Tensor density = (powers / powers.mean()).nan_to_num(0, 0) + 1;
  return pool.points.index_select(1, density.multinomial(count, false, at::make_generator<at::CPUGeneratorImpl>(seed)));
}

void FieldTask::prepare(int64_t step, double spent) {
  const Options& task = parts_->task;
  const int64_t every = parts_->equations.empty() ? 0 : task.integer("resample_every");
  if (every == 0 || step == 0 || step % every != 0) return;
  if (spent > kLastDraw) return;
  draw_.fill_(step / every);
  const bool adaptive = task.real("adaptive") > 0;
  // Once a hard place is solved its residual no longer draws points, so most of those that it has drawn stay.
  const int64_t turns = adaptive ? kTurns : 1;
  const at::Tensor renewed = points_.slice(1, step / every % turns, points_.size(1), turns);
  renewed.copy_(draw_points(draw_seed(), adaptive).narrow(1, 0, renewed.size(1)));
}

uint64_t FieldTask::draw_seed() const { return Random(setup_.seed).next() + 4 * draw_.item<int64_t>(); }

ProblemPtr FieldTask::problem(const Samples& samples) {
  if (!built_for_.defined() || !built_for_.equal(draw_)) {
    sites_ = sites({points_.clone()}, parts_->task.integer("boundary_points"), draw_seed());
    whole_ = takes_batches() ? nullptr : std::make_shared<Collocation>(network_, sites_, training_);
    built_for_ = draw_.clone();
  }
  return whole_ ? whole_
                : std::make_shared<Collocation>(network_, sites_, training_.chosen(drawn(samples, training_.size())));
}

bool FieldTask::fixed() const {
  return !takes_batches() && (parts_->equations.empty() || parts_->task.integer("resample_every") == 0);
}

NamedState FieldTask::state() const { return {{"points", points_}, {"draw", draw_}}; }

at::Tensor FieldTask::compared(const Truth& truth, const PointSet& set, const Functions& functions) const {
  Expressions formulas;
  for (int64_t i = 0; i < std::ssize(truth.values); ++i) {
    if (truth.values[i]) formulas.insert(formulas.end(), {symbol({Symbol::Kind::kField, i}), truth.values[i]});
  }
  at::Tensor pairs = values(formulas, set, functions).unflatten(0, {-1, 2});
  if (up_to_a_factor_) pairs.select(1, 0).mul_((pairs.prod(1).sum() / pairs.select(1, 0).square().sum()).nan_to_num(1));
  return pairs;
}

Metrics FieldTask::validate(const std::function<void()>& heartbeat) const {
  const Space& space = parts_->space;
  Metrics all;
  for (const auto& [name, value] : fresh_terms()) all["validation_" + name] = value;
  for (const std::string& name : space.unknowns) {
    all["unknowns." + name] =
        values({space.scope.names.at(name)}, fresh_sites_[0].set.slice(0, 1), held_out_).flatten()[0].item<double>();
  }
  heartbeat();
  if (!truth_) return all;
  const auto error_of = [](const at::Tensor& pairs) {
    const double size = norm_of(pairs.select(-3, 1));
    return norm_of(pairs.diff(1, -3)) / (size > 0 ? size : std::sqrt(pairs.numel() / 2));
  };
  const at::Tensor pairs = compared(*truth_, truth_->set, held_out_);
  all["error"] = error_of(pairs);
  for (int64_t i = 0, row = 0; pairs.size(0) > 1 && i < std::ssize(space.fields); ++i) {
    if (truth_->values[i]) all["error." + space.fields[i]] = error_of(pairs[row++]);
  }
  return all;
}

std::vector<training::Picture> FieldTask::pictures() const {
  constexpr size_t kMostFields = 6;
  const auto& [task, space, equations] = *parts_;
  const View view(space);
  const Functions first = held_out_.chosen(at::arange(1));
  const std::string whose = network_.branch ? ", for one held-out function" : "";
  const auto shown = [&](const Expressions& formulas) { return values(formulas, view.set, first); };
  std::vector<training::Picture> all;
  for (size_t i = 0; i < std::min(kMostFields, space.fields.size()); ++i) {
    const Expression field = space.scope.names.at(space.fields[i]);
    all.push_back(view.picture(space.fields[i] + whose, shown({field})));
    if (!truth_ || !truth_->values[i] || up_to_a_factor_) continue;
    const Expression error = call("-", {field, truth_->values[i]});
    training::Picture picture =
        view.picture("Error of " + space.fields[i], truth_->everywhere ? shown({error}) : all.back().values);
    if (!truth_->everywhere) {
      picture.title = fmt::format("Largest error of {} at the file's points", space.fields[i]);
      picture = binned(picture, view, truth_->set, values({error}, truth_->set, first).flatten().abs());
    }
    all.push_back(picture);
  }
  if (equations.empty()) return all;
  const at::Tensor residuals = shown(equations.interior()->residuals);
  all.push_back(residuals.size(0) == 1 ? view.picture("Residual of the equation", residuals)
                                       : view.picture("Norm of the equations' residuals", residuals.norm(2, {0})));
  return all;
}

}  // namespace palmette::pde

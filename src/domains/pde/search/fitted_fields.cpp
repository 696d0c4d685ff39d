#include "domains/pde/search/fitted_fields.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "core/progress.h"
#include "core/random.h"
#include "domains/pde/equations/blind_spots.h"
#include "domains/pde/equations/field_kind.h"
#include "domains/pde/equations/noise.h"
#include "domains/pde/equations/other_solutions.h"
#include "domains/pde/equations/singular_values.h"
#include "domains/pde/equations/spare_conditions.h"
#include "domains/pde/equations/well_posed.h"
#include "domains/pde/search/forward_fit.h"
#include "domains/pde/series/nearest_mode.h"
#include "train/task/repeated_rows.h"

namespace palmette::pde {
namespace {

constexpr double kExactWeight = 100;  // Of measurements without noise.

Options pde_section(const TaskSetup& setup) { return training::section("task", pde_options(), setup, pde_tables()); }

/// A table's points, with each field's values as a given row: NaN where it has none.
PointSet samples_in(io::Table table, const Space& space, bool gaps) {
  const int64_t fields = std::ssize(space.fields);
  PointSet set{space.points_in(table, space.dimensions() + fields)};
  set.given = at::full({fields, set.size()}, NAN, at::kDouble);
  for (int64_t i = 0; i < fields; ++i) {
    const std::optional<int64_t> column = table.is_unnamed() ? space.dimensions() + i : table.find(space.fields[i]);
    if (column) set.given[i].copy_(table.column(*column, gaps));
  }
  require(!set.given.isnan().all().item<bool>(), "{} has no values of {}; its columns are {:.200}", table.origin,
          fmt::join(space.fields, " or "), fmt::to_string(fmt::join(table.names, ", ")));
  table.note_unused();
  return set;
}

/// The reference without the points at which all its values were fitted as measurements.
PointSet unmeasured(const PointSet& reference, const PointSet& measured, const EventSink& sink) {
  const at::Tensor fields = reference.given.select(1, 0).isfinite().nonzero().flatten();
  const auto rows = [&](const PointSet& set) { return at::cat({set.points, set.given.index_select(0, fields)}).t(); };
  const at::Tensor apart =
      (training::first_copies(at::cat({rows(measured), rows(reference)})).slice(0, measured.size()) >= measured.size())
          .nonzero()
          .flatten();
  require(apart.numel() > 0,
          "task.measurements has all of task.reference, so no point is held out to measure the error by. Remove "
          "task.reference, or set task.allow_overlap = true to measure the fit.");
  if (apart.numel() == reference.size()) return reference;
  emit(sink, Event::Kind::kNote,
       fmt::format("the error is not measured at the {} of task.reference that task.measurements has too",
                   counted(reference.size() - apart.numel(), "point")));
  return reference.chosen(apart);
}

/// The solution that is zero everywhere, with the unknowns at their first guesses.
Series zero_solution(const Space& space) {
  const SeriesBasis basis(even_axes(space, 0));
  const auto fields = std::ssize(space.fields);
  return {basis, fields,
          at::cat({at::zeros({fields * basis.size()}, at::kDouble), at::tensor(space.guesses, at::kDouble)})};
}

/// Values of the unknowns, such as "(a = 1, b = 2)".
std::string with_names(const Space& space, const std::vector<double>& values) {
  std::vector<std::string> each;
  each.reserve(values.size());
  for (const double value : values) each.push_back(fmt::format("{} = {:.4g}", space.unknowns[each.size()], value));
  return fmt::format("({})", fmt::join(each, ", "));
}

}  // namespace

std::vector<OptionInfo> pde_options() {
  return training::concatenated(
      {equation_options(),
       {real_option("accuracy", 0.01, "The relative error within which it counts as solved; 0 for no verdict."),
        flag_option("search", false,
                    "Choose the method. It is on unless the config chooses a network, method or steps."),
        flag_option("build_in", false, "Build boundary values into the network. It is on in a search."),
        text_option("guess", "Rough formulas for the fields, to choose among several solutions."),
        file_option("measurements", "A table to fit."),
        real_option("measurement_weight", 0, "The weight of each field's mean square; 0 goes by its noise.", 0, 1e30),
        text_option("noise", "The standard deviation of each field's measurements. By default it is estimated."),
        file_option("reference", "A table to measure the error by."), training::overlap_option()},
       io::Reading::keys(true)});
}

std::vector<std::string> pde_tables() {
  std::vector<std::string> all = field_tables();
  all.emplace_back("parameters");
  return all;
}

FittedFields::FittedFields(const TaskSetup& setup) : FieldTask(setup) {
  take_domain_from_mesh(pde_section(setup));
  choose_sizes(pde_section(setup_));
  const Options task = pde_section(setup_);
  require(!items_of(task, "equation").empty(), "[task] needs an equation, such as equation = \"u_xx + u_yy = 1\"");
  const Space& space = read(task);
  accuracy_ = task.real("accuracy");
  for (const char* key : {"measurement_weight", "noise"}) {
    if (task.text("measurements").empty()) task.forbid(key, "there is no task.measurements");
  }
  std::vector<std::string> names = space.scope.coordinates;
  names.insert(names.end(), space.fields.begin(), space.fields.end());
  const auto samples = [&](const char* key, bool gaps) {
    return samples_in(open(task, key, io::table_with(names)).table(), space, gaps);
  };
  std::optional<PointSet> measured;
  if (!task.text("measurements").empty()) add_measurements(task, measured.emplace(samples("measurements", true)));
  if (!measured && !space.unknowns.empty() && task.flag("scale")) normalise_eigenfunction(task);
  if (!task.text("reference").empty()) {
    Truth& truth = truth_.emplace(Truth{.set = samples("reference", false)});
    if (measured && !task.flag("allow_overlap")) truth.set = unmeasured(truth.set, *measured, setup.sink);
    for (int64_t i = 0; i < truth.set.given.size(0); ++i)
      truth.values.push_back(truth.set.given[i][0].isnan().item<bool>() ? nullptr : symbol({Symbol::Kind::kGiven, i}));
  }
  begin(training::section("model", nn::network_options(), setup_));
  if (!task.flag("search")) task.forbid("guess", "a network does not start from it. Set task.search = true");
  if (!items_of(task, "guess").empty()) start_from(space.formulas_by_field(items_of(task, "guess"), "task.guess"));
}

void FittedFields::start_from(const Expressions& guesses) {
  Expressions all = guesses;
  for (size_t i = 0; i < all.size(); ++i) all[i] = all[i] ? all[i] : number(scales_.means[i]);
  for (const double guess : space().guesses) all.push_back(number(guess));
  const SeriesBasis basis(even_axes(space(), space().dimensions() == 1 ? 60 : 400));
  start_ = std::make_shared<Series>(Series::nearest(space(), basis, [&](const PointSet& set) {
    at::Tensor found = zero_solution(space()).values(all, set);
    require(found.isfinite().all().item<bool>(), "task.guess is not finite everywhere");
    return found;
  }));
}

// A Gauss-Newton step costs the points times the square of the weights, so the network is narrow and deep.
void FittedFields::choose_sizes(const Options& task) {
  const Space space(task, {}, attachments(task));
  const int64_t dimensions = space.dimensions(), fields = std::ssize(space.fields);
  const std::string kind = training::section("model", nn::network_options(), setup_).text("kind");
  const int64_t width = 8 + 2 * dimensions + 4 * (fields - 1),
                points = std::array{256, 2048, 4096, 8192}[std::min<int64_t>(dimensions, 4) - 1];
  for (const auto& [key, value] : {std::pair{"model.width", kind == "kan" ? width / 2 : width},
                                   {"model.layers", kind == "kan" ? 2 : (kind == "resnet" ? 4 : 5)},
                                   {"task.points", points},
                                   {"task.boundary_points", points / (dimensions > 2 ? 4 : 8)}})
    setup_.defaults.emplace(key, std::to_string(value));
}

void FittedFields::add_measurements(const Options& task, PointSet all) {
  all = all.chosen(at::tensor(Random(setup_.seed).permutation(all.size())));  // Coarse levels take the first.
  const Expressions noises = space().formulas_by_field(items_of(task, "noise"), "task.noise", /*of_given=*/true);
  for (int64_t i = 0; i < std::ssize(space().fields); ++i) {
    const PointSet own = all.chosen(all.given[i].isfinite().nonzero().flatten());
    Expression misfit = call("-", {symbol({Symbol::Kind::kField, i}), symbol({Symbol::Kind::kGiven, i})});
    require(own.size() > 0 || !noises[i], "task.noise has {}, of which there are no measurements", space().fields[i]);
    if (own.size() == 0) continue;
    double noise = 0, weight = task.real("measurement_weight");
    if (noises[i]) {
      const at::Tensor each = own.values(noises[i]);
      require((each.isfinite() & (each > 0)).all().item<bool>(), "task.noise must be above 0 at each measurement");
      noise = each.pow(-2).mean().rsqrt().item<double>();
      misfit = call("*", {misfit, call("/", {number(noise), noises[i]})});
    }
    noise_.push_back(noise);
    if (weight == 0) {
      weight = kExactWeight;
      // The noise then costs a network as much as residuals of this share would.
      constexpr double kResidual = 0.03;
      const double scatter = noise > 0 ? noise : estimated_noise(space(), own.points, own.given[i]);
      const double spread = own.given[i].std(/*unbiased=*/false).item<double>();
      if (scatter > 0 && spread > 0) weight = std::min(weight, std::pow(kResidual * spread / scatter, 2));
    }
    measured_.push_back(
        {std::make_shared<Term>(std::vector{"measured_" + space().fields[i]}, Expressions{misfit}, weight), own});
  }
}

// A problem that is linear in the fields, and that zero solves whatever its unknowns are, is one of eigenvalues. Any
// multiple of an eigenfunction is one, so its value is fixed: where the mode nearest the guess is largest, or else at a
// point that no symmetry singles out.
void FittedFields::normalise_eigenfunction(const Options& task) {
  const Geometry& geometry = space().geometry();
  const PointSet some = geometry.interior(64, 0);
  const Series zero = zero_solution(space());
  zero.weights.slice(0, zero.coefficients().numel()).mul_(1.1).add_(0.37);  // A first guess of 0 may hide a source.
  const auto is_field = [](const Symbol& s) { return s.kind == Symbol::Kind::kField; };
  for (const Collocation::Site& site : equations().sites(some, 64, 0)) {
    for (const Term::Partial& p : site.term->slopes) {
      if (is_field(p.by) && std::ranges::any_of(symbols_in(p.value), is_field)) return;
    }
    if (zero.values(site.term->residuals, site.set).ne(0).any().item<bool>()) return;
  }
  const at::Tensor places = (some.points - geometry.centre()) / geometry.half_sides();
  const at::Tensor wanted = 0.13 + 0.083 * at::arange(places.size(0), at::kDouble).unsqueeze(1);
  PointSet pin = some.chosen((places - wanted).square().sum(0).argmin().view({1}));
  if (const std::optional<NearestMode> nearest = nearest_mode(space(), equations())) {
    const Series& mode = nearest->mode;
    set_guess(0, nearest->guess);
    const PointSet many = geometry.interior(1024, 0);
    pin = many.chosen(mode.values({symbol({Symbol::Kind::kField, 0})}, many)[0].abs().argmax().view({1}));
    nearest_eigenvalue_ = mode.weights[-1].item<double>();
    mode.coefficients().div_(mode.values({symbol({Symbol::Kind::kField, 0})}, pin));
    if (geometry.is_box()) start_ = std::make_shared<Series>(mode);
  }
  pin.given = at::full({std::ssize(space().fields), 1}, NAN, at::kDouble);
  pin.given[0].fill_(1);
  add_measurements(task, pin);
  up_to_a_factor_ = true;
  emit(setup_.sink, Event::Kind::kNote,
       fmt::format("zero solves this, so it is taken as an eigenvalue problem, with {} = 1 at {}", space().fields[0],
                   space().describe(pin.points.select(1, 0))));
}

void FittedFields::require_determined() const {
  if (accuracy_ == 0 || setup_.resumes) return;
  if (has_a_jump_outside_its_flux(space(), equations())) {
    emit(setup_.sink, Event::Kind::kWarning,
         "a factor of a second derivative jumps, as k does in k*T_xx. This keeps the slope continuous, and not the "
         "flux. For layers of materials, write q = k*T_x, and the equation with q_x.");
  }
  refuse_empty_conditions(space(), equations());
  if (!measured_.empty()) return;
  const FieldProblem problem = posed();
  refuse_open_boundary(space(), equations());
  refuse_crowded_boundary(space(), equations());
  // A stiff ODE would look free at the sizes that are guessed for its fields. Its solution is checked afterwards.
  const size_t starts = equations().initial() ? equations().initial()->residuals.size() : 0;
  const bool is_started = space().dimensions() == 1 && starts > 0 && starts == problem.state().size();
  if (!problem.is_linear() || is_started) return;
  const std::string free = undetermined_in(problem, zero_solution(space()), /*is_solved=*/false);
  require(free.empty(),
          "the equations and conditions do not determine {}, so there are many solutions, or none. A condition may be "
          "missing: a beam needs four, an equation of second order in time needs an initial rate, and conditions on "
          "derivatives alone need one value, in task.measurements. A coordinate that only labels the problem belongs "
          "in task.parameters. Or else the problem is at a resonance or a critical load, or diffuses backwards.",
          free);
}

std::shared_ptr<const Solution> FittedFields::solution() const {
  if (expansion_) return expansion_;
  FieldNetwork precise = network_;
  precise.like = at::TensorOptions(at::kDouble).device(at::kCPU);
  return std::make_shared<NetworkSolution>(precise, weights_.to(precise.like));
}

ErrorEstimate FittedFields::estimate(const std::function<void()>& heartbeat) const {
  if (known_ && !known_->error_bars.empty()) return *known_;  // Its forward problem has passed the checks below.
  const std::shared_ptr<const Solution> held = solution();
  const Solution& solution = *held;
  ErrorEstimate found =
      known_ ? unless_undetermined(posed(), solution, *known_) : estimate_error(posed(), solution, heartbeat);
  if (!known_) found.error = std::max(found.error, leak_of_slender_parts(posed(), solution));
  found.error = std::max(found.error, unbalanced_load(posed(), solution, zero_solution(space())));
  if (crosses_a_pole(solution, {posed().equations.interior(), space().geometry().interior(4096, 0)}))
    found.error = std::max(found.error, 1.0);
  if (const std::string vanished = fits_unknowns() ? vanished_unknown(posed(), solution, zero_solution(space())) : "";
      !vanished.empty())
    return {.error = 1, .worst = vanished, .determined = false};
  // Only a series goes in windows so short that it follows such growth.
  constexpr double kMostGrowth = 10;
  const Geometry& geometry = space().geometry();
  if (dynamic_cast<const SeriesWindows*>(&solution) == nullptr &&
      growth_at_rest(posed(), solution, geometry.lower.back(), geometry.upper.back(), 256) > kMostGrowth)
    found.error = std::max(found.error, 1.0);
  return found;
}

double FittedFields::aim() const {
  double share = 1;
  for (size_t i = 0; i < scales_.centres.size(); ++i)
    share = std::min(share, scales_.sizes[i] / std::hypot(scales_.centres[i], scales_.sizes[i]));
  return accuracy_ * std::max(share, 1e-6);
}

// Only the lowest mode has one sign.
bool FittedFields::is_higher_mode() const {
  if (!up_to_a_factor_) return false;
  const at::Tensor found = values({symbol({Symbol::Kind::kField, 0})}, space().geometry().interior(512, 0), held_out_);
  return (found.min() < -0.05 * found.max()).item<bool>();
}

// A series finds the smooth modes of a region with corners more readily than the rough ones.
bool FittedFields::may_have_skipped_a_mode() const {
  if (!up_to_a_factor_) return false;
  const auto eigenvalue = values({symbol({Symbol::Kind::kUnknown, 0})}, space().geometry().interior(512, 0), held_out_)
                              .mean()
                              .item<double>();
  const double distance = std::abs(eigenvalue - space().guesses[0]);
  if (nearest_eigenvalue_ &&
      std::abs(*nearest_eigenvalue_ - space().guesses[0]) <
          distance - 0.3 * std::min(distance, std::abs(eigenvalue)) - 0.02 * std::abs(eigenvalue))
    return true;
  if (nearest_eigenvalue_ && space().geometry().is_box()) return false;
  return is_higher_mode() && distance > 0.25 * std::abs(eigenvalue);
}

double FittedFields::variation_of(const std::string& name) const {
  const int64_t field = std::ranges::find(space().fields, name) - space().fields.begin();
  if (field == std::ssize(space().fields)) return 1;
  const at::Tensor found = values({symbol({Symbol::Kind::kField, field})}, spread_points(), held_out_);
  const at::Tensor size = found.square().mean().sqrt();
  return (found.max() - found.min() < 0.35 * size).item<bool>() ? (found.std() / size).item<double>() : 1;
}

bool FittedFields::accepts(const ErrorEstimate& found) const {
  return found.determined && found.error <= accuracy_ &&
         found.error <= std::max(1e-9, 3 * accuracy_ * variation_of(found.worst));
}

std::string FittedFields::objection() const {
  const std::shared_ptr<const Solution> held = solution();
  const Solution& solution = *held;
  for (const std::string& text :
       {unreachable_condition(posed(), solution, accuracy_), contradicting_measurements(posed(), solution, accuracy_),
        contradicting_conditions(posed(), solution, accuracy_), likelier_solution(posed(), solution)}) {
    if (!text.empty()) return text;
  }
  if (const std::string beyond = beyond_tables(); !beyond.empty())
    return beyond + ". This solution takes the table's nearest value there. If that is right, add a row that says so";
  if (!may_have_skipped_a_mode()) return "";
  return fmt::format(
      "this mode is far from the first guess of {0}, and a nearer one may have been missed. If it is the one "
      "that you want, take its {0} as the guess",
      space().unknowns[0]);
}

std::vector<double> FittedFields::unknowns() const {
  const at::Tensor all = solution()->unknowns(space()).contiguous();
  return {all.const_data_ptr<double>(), all.const_data_ptr<double>() + all.numel()};
}

bool FittedFields::misses_measurements() const {
  return !contradicting_measurements(posed(), *solution(), accuracy_).empty();
}

std::string FittedFields::contradiction(const ErrorEstimate& found) const {
  return fits_unknowns() && (known_ || found.is_from_noise())
             ? contradicting_measurements(posed(), *solution(), accuracy_)
             : "";
}

std::string FittedFields::fitted_values(const ErrorEstimate& found) const {
  if (!fits_unknowns() || found.error_bars.empty()) return "";
  const std::vector<double> values = unknowns();
  int64_t count = 0;
  for (const Collocation::Site& site : measured_) count += site.set.size();
  if (count <= std::ssize(values) && std::ranges::max(noise_) == 0) {
    return fmt::format(
        " The unknowns are {}. This takes the measurements as exact, since they are too few to show "
        "their noise. For error bars, give task.noise.",
        with_names(space(), values));
  }
  std::string text;
  for (size_t i = 0; i < values.size(); ++i)
    text += fmt::format(" {} is {:.6g} ± {:.2g}.", space().unknowns[i], values[i], found.error_bars[i]);
  return text;
}

Verdict FittedFields::verdict_of(const ErrorEstimate& found, const std::string& advice) const {
  Verdict verdict{.solved = accepts(found), .error_estimate = found.reported()};
  for (size_t i = 0; i < found.error_bars.size() && found.determined; ++i)
    verdict.metrics["error_bars." + space().unknowns[i]] = found.error_bars[i];
  const int digits = std::abs(found.error / accuracy_ - 1) < 0.05 ? 4 : 2;
  const std::string size = fmt::format("the relative error of {} is about {:.{}g}", found.worst, found.error, digits);
  std::string doubt = verdict.solved ? objection() : contradiction(found);
  if (doubt.empty() && !found.doubt.empty() && found.determined && (verdict.solved || found.is_from_noise()))
    doubt = fmt::format("{} fits the measurements, but {}", with_names(space(), unknowns()), found.doubt);
  if (!doubt.empty()) {
    verdict.solved = false;
    verdict.text = fmt::format("Not solved: {}.", doubt);
  } else if (verdict.solved) {
    verdict.text = fmt::format("Solved: {}.", size);
    verdict.text += fitted_values(found);
    if (is_higher_mode())
      verdict.text +=
          " This mode is the nearest to the first guess. It changes sign, so it may not be the fundamental.";
  } else if (!found.determined && up_to_a_factor_) {
    verdict.text = fmt::format(
        "Not solved: several modes share this {}, so {} may be any mix of them. A condition of symmetry would choose "
        "one.",
        space().unknowns[0], space().fields[0]);
  } else if (!found.determined && !found.rival.empty()) {
    verdict.text = fmt::format(
        "Not solved: the measurements fit {} as well as {}. Give the values that you mean as first guesses, or "
        "measure something that tells them apart.",
        with_names(space(), found.rival), with_names(space(), unknowns()));
  } else if (!found.determined) {
    verdict.text = fmt::format(
        "Not solved: near this solution, the equations and conditions do not determine {}. Add "
        "a condition or a measurement{}.",
        found.worst,
        space().unknowns.size() > 1 ? ". If only a ratio or a product of unknowns matters, make one of them a constant"
                                    : "");
  } else if (found.error <= accuracy_) {
    verdict.text = fmt::format("Not solved: {}, but that is {:.2g} of its variation, and task.accuracy is {}. {}", size,
                               std::min(found.error / variation_of(found.worst), 1.0), accuracy_, advice);
  } else {
    verdict.text = fmt::format(
        "Not solved: {}, and task.accuracy is {}. {}", size, accuracy_,
        found.is_from_noise()
            ? "That is what the scatter of the measurements about this fit leaves. If that will do, raise "
              "task.accuracy. If the fit is far from them, try other first guesses." +
                  fitted_values(found)
            : (found.term.empty() ? "" : fmt::format("The largest residual is that of '{}'. ", found.term)) + advice);
  }
  if (doubt.empty() && !verdict.solved) {
    const std::string spare = contradicting_conditions(posed(), *solution(), accuracy_);
    if (!spare.empty()) verdict.text += fmt::format(" Also, {}.", spare);
  }
  if (doubt.empty() && found.determined && !found.rival.empty()) {
    verdict.text += fmt::format(" The measurements fit {} as well, but that is further from the first guesses.",
                                with_names(space(), found.rival));
  }
  return verdict;
}

std::optional<Verdict> FittedFields::judge(const std::function<void()>& heartbeat) {
  if (accuracy_ == 0) return std::nullopt;
  ErrorEstimate found = estimate(heartbeat);
  if (fits_unknowns() && accepts(found)) found = checked_by_forward_fit(*this, setup_, found, heartbeat);
  return verdict_of(found,
                    "Train for longer, or leave out train.steps, [model] and [optimizer] to let Palmette choose.");
}

at::Tensor FittedFields::values(const Expressions& formulas, const PointSet& set, const Functions& functions) const {
  return expansion_ ? expansion_->values(formulas, set).unsqueeze(1) : FieldTask::values(formulas, set, functions);
}

Metrics FittedFields::fresh_terms() const {
  if (!expansion_) return FieldTask::fresh_terms();
  Metrics all;
  for (const auto& [term, set, cheaper] : fresh_sites_) {
    const at::Tensor means = expansion_->values(term->residuals, set).square().mean(1);
    for (int64_t i = 0; i < means.numel(); ++i)
      all["loss"] += term->weight * (all["loss." + term->names[i]] = means[i].item<double>());
  }
  return all;
}

NamedState FittedFields::stored_tensors() const {
  if (!expansion_) return FieldTask::stored_tensors();
  NamedState all = attached_tensors();
  all.insert(expansion_->stored());
  return all;
}

}  // namespace palmette::pde

#include "domains/pde/series/error_estimate.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "domains/pde/series/series_equations.h"

namespace palmette::pde {
namespace {

constexpr int64_t kQuickWeights = 200, kFullWeights = 1200, kHighestDegree = 160;

const std::string& name_at(const Space& space, int64_t place) {
  return place < std::ssize(space.fields) ? space.fields[place] : space.unknowns[place - space.fields.size()];
}

/// The sizes that the solution really has.
Scales scales_of(const FieldProblem& problem, const Solution& solution) {
  const PointSet some = problem.space.geometry().interior(512, 0);
  const at::Tensor sizes = solution.values(problem.space.fitted(), some).square().mean(1).sqrt();
  Scales scales = problem.scales;
  for (int64_t i = 0; double& size : scales.sizes) {
    const auto own = sizes[i++].item<double>();
    if (std::isfinite(own) && own > 1e-6 * size) size = own;
  }
  return scales;
}

/// The values of the weights [count, weights] at some points, as [count, fields and unknowns, points].
at::Tensor values_of(const SeriesBasis& basis, int64_t fields, const at::Tensor& weights, const PointSet& set) {
  SeriesBasis::Tables tables(basis, set.points);
  std::vector<at::Tensor> all;
  for (const at::Tensor& own : weights.unbind()) {
    all.push_back(at::cat({basis.sums(own.narrow(0, 0, fields * basis.size()).view({fields, -1}), {}, tables),
                           own.slice(0, fields * basis.size()).unsqueeze(1).expand({-1, set.size()})}));
  }
  return at::stack(all);
}

/// A window of the error's series, and the solution in it.
struct Stretch {
  std::vector<SeriesBasis::Axis> axes;
  const Solution* solution;
};

std::vector<Stretch> stretches_of(const FieldProblem& problem, const Solution& solution, int64_t weights) {
  const Space& space = problem.space;
  const int64_t products =
      std::min(weights / std::ssize(space.fields), space.dimensions() == 1 ? kHighestDegree : weights);
  if (problem.state().empty()) return {{even_axes(space, products), &solution}};
  const int64_t count = (weights < kFullWeights ? 4 : 16) * (space.dimensions() == 1 ? 8 : 1);
  const auto time = [&](int64_t i) {
    return std::lerp(space.geometry().lower.back(), space.geometry().upper.back(),
                     static_cast<double>(i) / static_cast<double>(count));
  };
  std::vector<Stretch> all(count, {even_axes(space, products, space.dimensions() == 1 ? 12 : 5, 0, 1), &solution});
  for (int64_t i = 0; i < count; ++i)
    std::tie(all[i].axes.back().low, all[i].axes.back().high) = std::pair(time(i), time(i + 1));
  return all;
}

/// A series has no error within its own degrees, so the error's go further.
std::vector<Stretch> stretches_of(const SeriesWindows& solution) {
  std::vector<Stretch> all;
  for (const Series& window : solution.windows) {
    Stretch& stretch = all.emplace_back(Stretch{window.basis.axes(), &window});
    for (SeriesBasis::Axis& axis : stretch.axes)
      axis.degree += (stretch.axes.size() > 3 ? 1 : 2) + axis.degree / 20 * 2;
    for (SeriesBasis::Axis& axis : stretch.axes) axis.degree += axis.periodic ? axis.degree % 2 : 0;
  }
  return all;
}

/// The sums over the windows. They are for each field and unknown.
struct Squares {
  at::Tensor solution, corrected, direct, scattered, noisy;
  std::pair<double, std::string> worst_term;
  double bias = 0, overlooked = 0;  ///< As shares of the solution.
};

Squares squares_over(const FieldProblem& problem, const std::vector<Stretch>& stretches, const Scales& scales,
                     const std::function<void()>& heartbeat) {
  const int64_t fields = std::ssize(problem.space.fields), draws = stretches.size() > 32 ? 2 : 6,
                noisy_draws = problem.measured.empty() ? 0 : 64;
  at::Generator random = at::make_generator<at::CPUGeneratorImpl>(0);
  const auto zeros = [&] { return at::zeros({std::ssize(scales.sizes)}, at::kDouble); };
  Squares sums{zeros(), zeros(), zeros(), zeros(), zeros()};
  std::optional<SeriesBasis> earlier;
  std::optional<Linearized> latest;
  at::Tensor errors, signature;
  for (const Solution* before = nullptr; const auto& [axes, solution] : stretches) {
    const SeriesBasis basis(axes);
    const SeriesEquations equations(problem, basis, std::exchange(before, solution));
    // A linear problem often has the same system in every window.
    const at::Tensor previous = std::exchange(signature, equations.signature(*solution));
    if (!latest || previous.sizes() != signature.sizes() || !previous.allclose(signature, 1e-9, 0)) {
      latest.reset();
      latest.emplace(equations.linearize(*solution, scales));
    }
    const Linearized& system = *latest;
    const at::Tensor residuals = (equations.residuals(*solution) * system.row_weights).unsqueeze(0);
    const at::Tensor rest = residuals + system.times(system.steps(residuals));
    const at::Tensor signs = at::randint(2, {draws + noisy_draws, rest.size(1)}, random, at::kDouble).mul_(2).sub_(1);
    signs.slice(0, 0, draws).slice(1, equations.first_measured_row()).zero_();
    signs.slice(0, draws).slice(1, 0, equations.first_measured_row()).zero_();
    at::Tensor sources = at::cat({residuals, signs * equations.uncertainties(rest[0], system.noise)});
    if (earlier) sources += equations.carried(*earlier, errors) * system.row_weights;
    errors = system.steps(sources);
    errors += system.steps(sources + system.times(errors));  // The normal equations lose digits.
    earlier = basis;

    const PointSet set = equations.even_points();
    const at::Tensor own = solution->values(problem.space.fitted(), set), found = values_of(basis, fields, errors, set);
    const auto add = [&](const at::Tensor& sum, const at::Tensor& x) {
      if (x.numel() > 0) sum.add_(x.square().mean(at::IntArrayRef{0, 2}), basis.lengths().back());
    };
    add(sums.solution, own.unsqueeze(0));
    add(sums.corrected, own + found.slice(0, 0, 1));
    add(sums.direct, found.slice(0, 0, 1));
    add(sums.scattered, found.slice(0, 1, 1 + draws));
    add(sums.noisy, found.slice(0, 1 + draws));
    sums.worst_term = std::max(sums.worst_term, {residuals.norm().item<double>(), equations.worst_term(residuals[0])});
    sums.bias +=
        std::pow(equations.bias(rest[0]), 2) * basis.lengths().back() / problem.space.geometry().lengths().back();
    sums.overlooked += equations.overlooked(*solution, system.row_weights);
    heartbeat();
  }
  for (const at::Tensor& sum : {sums.solution, sums.corrected, sums.direct, sums.scattered, sums.noisy})
    sum.div_(problem.space.geometry().lengths().back());
  return sums;
}

ErrorEstimate estimate_from(const FieldProblem& problem, const Squares& squares) {
  // A field that the correction cancels is truly zero, and its error counts against the size that was expected.
  const at::Tensor expected = at::tensor(problem.scales.sizes, at::kDouble).square();
  const at::Tensor doubt = at::minimum(0.01 * squares.solution, 4 * squares.scattered + 1e-8 * squares.solution);
  // One that is merely far below that size is zero only beside another that is not: the size may be a bad guess.
  const at::Tensor is_tiny = squares.corrected < 1e-20 * expected;
  const at::Tensor vanishes = (squares.corrected <= doubt) | (is_tiny & ~is_tiny.all());
  const double missed = squares.overlooked > 0 && vanishes.all().item<bool>() ? 1 : squares.overlooked;
  const at::Tensor sizes = at::where(vanishes, at::maximum(expected, squares.solution), squares.corrected);
  const at::Tensor all = squares.direct + squares.scattered + squares.noisy;
  const at::Tensor errors = (all / sizes + squares.bias + missed * missed).sqrt().nan_to_num(1, 1).clamp(1e-15, 1e3);
  const auto place = errors.argmax().item<int64_t>();
  const at::Tensor bars = all.slice(0, std::ssize(problem.space.fields)).sqrt().nan_to_num().contiguous();
  return {.error = errors[place].item<double>(),
          .noise = problem.has_noise() ? (squares.noisy / sizes)[place].sqrt().nan_to_num(0, 0).item<double>() : 0,
          .worst = name_at(problem.space, place),
          .term = squares.worst_term.second,
          .error_bars = {bars.const_data_ptr<double>(), bars.const_data_ptr<double>() + bars.numel()}};
}

/// The most that a change can exceed the residuals that it causes.
struct Gain {
  double factor;
  int64_t place;    ///< Of the field or unknown that then changes most.
  double residual;  ///< The solution's own.
};

/// By inverse iteration, in the L2 norm of the region.
Gain largest_gain(const FieldProblem& problem, const Solution& solution, const Scales& scales,
                  const SeriesBasis& basis) {
  const int64_t fields = std::ssize(problem.space.fields), size = basis.size();
  const SeriesEquations equations(problem, basis, nullptr);
  const Linearized system = equations.linearize(solution, scales);
  const PointSet set = equations.even_points();
  SeriesBasis::Tables tables(basis, set.points);
  const at::Tensor products = at::zeros({size, set.size()}, at::kDouble);
  basis.add_products(products, {}, at::ones({set.size()}, at::kDouble), tables);
  const at::Tensor sizes = at::tensor(scales.sizes, at::kDouble).unsqueeze(1);
  at::Tensor values = at::randn({sizes.size(0), 1}, at::make_generator<at::CPUGeneratorImpl>(0), at::kDouble) +
                      at::randn({sizes.size(0), set.size()}, at::make_generator<at::CPUGeneratorImpl>(1), at::kDouble);
  at::Tensor change;
  for (int turn = 0; turn < 4; ++turn) {
    const at::Tensor pulled = values / values.norm() / sizes;
    change = system.inverse_times(
        at::cat({pulled.slice(0, 0, fields).mm(products.t()).flatten(), pulled.slice(0, fields).sum(1)}));
    values = values_of(basis, fields, change.unsqueeze(0), set)[0] / sizes;
  }
  const at::Tensor norms = values.square().mean(1).sqrt();
  return {(norms.max() / system.times(change.unsqueeze(0)).norm()).item<double>(), norms.argmax().item<int64_t>(),
          (equations.residuals(solution) * system.row_weights).norm().item<double>()};
}

}  // namespace

// A large gain alone may come from a thin or a stiff problem. But a free change is approximated better and better as
// the degree rises, or else it hides below the residuals, or below their rounding.
std::string undetermined_in(const FieldProblem& problem, const Solution& solution, bool is_solved) {
  const Space& space = problem.space;
  const Scales scales = scales_of(problem, solution);
  const double start = space.geometry().lower.back(), span = space.geometry().upper.back() - start;
  const double end = problem.state().empty() ? start : start + span / (space.dimensions() == 1 ? 1e4 : 16);
  const int64_t products = std::min<int64_t>(space.dimensions() == 1 ? 48 : 300, 900 / std::ssize(space.fields));
  std::vector<SeriesBasis::Axis> axes = even_axes(space, products, 8, start, end);
  const auto [fine, place, residual] = largest_gain(problem, solution, scales, SeriesBasis(axes));
  if (!(fine > 1e4)) return "";
  const bool lacks_a_start = problem.equations.initial_conditions() < std::ssize(problem.state());
  if (lacks_a_start || fine * std::max(is_solved ? residual : 0, 1e-13) > 1e-3) return name_at(space, place);
  if (space.dimensions() == 1) return "";  // There a free change would have reached the rounding.
  for (SeriesBasis::Axis& axis : axes) axis.degree = std::clamp<int64_t>(axis.degree / 4 * 2, 2, 4);
  return fine > 100 * largest_gain(problem, solution, scales, SeriesBasis(axes)).factor ? name_at(space, place) : "";
}

ErrorEstimate estimate_error(const FieldProblem& problem, const Solution& solution,
                             const std::function<void()>& heartbeat) {
  const auto* series = dynamic_cast<const SeriesWindows*>(&solution);
  if (series != nullptr && series->is_unfinished())
    return {.error = 1, .worst = problem.space.fields[0], .term = problem.equations.interior()->names[0]};
  const Scales scales = scales_of(problem, solution);
  const auto over = [&](const std::vector<Stretch>& stretches) {
    return estimate_from(problem, squares_over(problem, stretches, scales, heartbeat));
  };
  ErrorEstimate found =
      over(series != nullptr ? stretches_of(*series) : stretches_of(problem, solution, kQuickWeights));
  if (series == nullptr && found.error < 0.3) found = over(stretches_of(problem, solution, kFullWeights));
  return unless_undetermined(problem, solution, found);
}

ErrorEstimate unless_undetermined(const FieldProblem& problem, const Solution& solution, ErrorEstimate found) {
  if (problem.is_linear() && problem.measured.empty() && found.error > 0.01)
    return found;  // It was checked before training.
  if (const std::string free = undetermined_in(problem, solution, /*is_solved=*/true); !free.empty()) {
    found.worst = free;
    found.determined = false;
  }
  return found;
}

}  // namespace palmette::pde

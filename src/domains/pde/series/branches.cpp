#include "domains/pde/series/branches.h"

#include <ATen/ATen.h>

namespace palmette::pde {
namespace {

constexpr int kMostSystems = 150;

/// The end of a line at which all the conditions hold, if there is one.
std::optional<double> only_end(const FieldProblem& problem) {
  if (problem.space.dimensions() > 1) return std::nullopt;
  const Equations::Sites sites = problem.equations.sites(problem.space.geometry().interior(1, 0), 8, 0);
  std::set<double> ends;
  for (const Collocation::Site& site : std::span(sites).subspan(1))
    ends.insert({site.set.points.min().item<double>(), site.set.points.max().item<double>()});
  return ends.size() == 1 ? std::optional(*ends.begin()) : std::nullopt;
}

}  // namespace

Branches::Branches(const FieldProblem& problem, const SeriesBasis& basis, Scales scales)
    : problem_(problem), basis_(basis), scales_(std::move(scales)), equations_(problem, basis, nullptr) {}

at::Tensor Branches::newton_step(const SeriesEquations& equations, const Series& series, const at::Tensor& residuals,
                                 const SeriesEquations::Adjustment& adjust) {
  const Linearized system = equations.linearize(series, scales_, adjust);
  work += system.work();
  return system.steps((residuals * system.row_weights).unsqueeze(0))[0];
}

std::optional<Series> Branches::follow(const SeriesEquations& equations, Series start, const Homotopy& homotopy) {
  constexpr double kContraction = 0.35, kConverged = 0.01;  // Of a correction, beside the last and beside the first.
  const at::Tensor units = at::tensor(scales_.sizes, at::kDouble).repeat_interleave(start.basis.size());
  int systems = 0;
  const auto corrected = [&](Series trial, double share) -> std::optional<Series> {
    for (double first = 0, last = INFINITY; systems++ < kMostSystems;) {
      const at::Tensor residuals = homotopy.residuals(trial, share);
      if (!residuals.isfinite().all().item<bool>()) break;
      const at::Tensor change = newton_step(equations, trial, residuals, homotopy.adjustment(share));
      const auto size = (change / units).norm().item<double>();
      if (!(size < kContraction * last)) break;
      trial.weights = trial.weights + change;
      first = std::max(first, last = size);
      if (size <= std::max(kConverged * first, 1e-12)) return trial;
    }
    return std::nullopt;
  };
  for (double reached = 0, step = 1; systems < kMostSystems;) {
    step = std::min(step, 1 - reached);
    if (const std::optional<Series> next = corrected(start, reached + step)) {
      if (step == 1 - reached) return next;
      std::tie(start, reached, step) = std::tuple(*next, reached + step, 2 * step);
    } else {
      step /= reached > 0 ? 3 : 10;
    }
  }
  return std::nullopt;
}

// F(u) = (1 - s) F(start).
std::optional<Series> Branches::by_load_steps(const Series& start) {
  const SeriesEquations equations(problem_, start.basis, nullptr);
  const at::Tensor load = equations.residuals(start);
  return follow(equations, start, {[&](const Series& u, double s) { return equations.residuals(u) - (1 - s) * load; }});
}

// H(u) + s (F(u) - H(u)) = 0, where H has the highest derivatives of each equation of the second order or more.
std::optional<Series> Branches::by_viscosity() {
  const auto& [term, set, cheaper] = equations_.interior();
  std::vector<int> orders(term->residuals.size());
  for (const Term::Partial& p : term->slopes)
    orders[p.residual] = std::max(orders[p.residual], ops::order_of(p.by.derivative));
  if (std::ranges::max(orders) < 2) return std::nullopt;
  const auto stays = [&](const Term::Partial& p) {
    return orders[p.residual] < 2 || ops::order_of(p.by.derivative) == orders[p.residual];
  };
  Expressions rest = term->residuals;
  for (const Term::Partial& p : term->slopes) {
    if (stays(p))
      rest[p.residual] =
          orders[p.residual] < 2 ? number(0) : call("-", {rest[p.residual], call("*", {p.value, symbol(p.by)})});
  }
  const auto residuals = [&](const Series& u, double s) {
    at::Tensor all = equations_.residuals(u);
    all.slice(0, 0, equations_.first_condition_row()).sub_(u.values(rest, equations_.interior().set).flatten(), 1 - s);
    return all;
  };
  const auto adjustment = [&](double s) {
    return [=](const Term::Partial& p, const at::Tensor& slope) { slope.mul_(stays(p) ? 1 : s); };
  };
  return follow(equations_, Series::first_guess(problem_, basis_), {residuals, adjustment});
}

std::optional<Series> Branches::by_growth() {
  constexpr int kLengths = 16;
  constexpr double kGrowth = 1.5;
  const std::optional<double> end = only_end(problem_);
  if (!end) return std::nullopt;
  const SeriesBasis::Axis whole = basis_.axes()[0];
  const auto part = [&](int shorter) {
    const double share = std::pow(kGrowth, -shorter);
    return SeriesBasis({{std::lerp(*end, whole.low, share), std::lerp(*end, whole.high, share), false, whole.degree}});
  };
  std::optional<Series> series = by_load_steps(Series::first_guess(problem_, part(kLengths)));
  for (int shorter = kLengths - 1; series && shorter >= 0; --shorter) {
    const SeriesBasis::Axis known = series->basis.axes()[0];
    series = by_load_steps(Series::nearest(problem_.space, part(shorter), [&](const PointSet& set) {
      return series->values(problem_.space.fitted(), {set.points.clamp(known.low, known.high)});
    }));
  }
  return series;
}

// Newton's steps creep as time does if any growth of the field counts as decay.
Series Branches::by_relaxation(int diffusion) {
  const auto as_decay = [&](const Term::Partial& p, const at::Tensor& slope) {
    if (ops::order_of(p.by.derivative) == 0) slope.abs_().mul_(-diffusion);
  };
  Series series = Series::first_guess(problem_, basis_);
  for (int systems = 0; systems < kMostSystems; ++systems) {
    const at::Tensor change = newton_step(equations_, series, equations_.residuals(series), as_decay);
    if (!change.isfinite().all().item<bool>()) break;
    series.weights = series.weights + change;
    if ((change.norm() <= 1e-3 * series.weights.norm()).item<bool>() && !is_unstable(series)) break;
  }
  return series;
}

int Branches::diffusion_of(const Series& solution) const {
  if (problem_.space.fields.size() > 1 || problem_.space.has_time() || problem_.has_spare_equations() ||
      problem_.equations.order() != 2 || only_end(problem_))
    return 0;
  std::set<int> signs;
  for (const Term::Partial& p : equations_.interior().term->slopes) {
    if (std::ranges::max(p.by.derivative) == 2)
      signs.insert(solution.values({p.value}, equations_.interior().set).nanmedian().sign().nan_to_num().item<int>());
  }
  return signs.size() == 1 ? *signs.begin() : 0;
}

// By the maximum principle, a state is stable if and only if an even source raises it everywhere.
bool Branches::is_unstable(const Series& solution) {
  const int diffusion = diffusion_of(solution);
  if (diffusion == 0) return false;
  const at::Tensor source = at::zeros_like(equations_.residuals(solution));
  source.slice(0, 0, equations_.first_condition_row()).fill_(diffusion);
  const Series response(basis_, 1, newton_step(equations_, solution, source));
  const at::Tensor values = response.values(problem_.space.fitted(), equations_.even_points());
  return (values.min() < -0.02 * values.abs().max()).item<bool>();
}

std::vector<Series> Branches::starts(const Series& found) {
  std::vector<Series> all;
  for (const std::optional<Series>& start :
       {by_load_steps(Series::first_guess(problem_, basis_)), by_viscosity(), by_growth()}) {
    if (start) all.push_back(*start);
  }
  if (is_unstable(found)) all.push_back(by_relaxation(diffusion_of(found)));
  return all;
}

std::pair<bool, double> Branches::rank(const Series& solution) {
  double roughness = 0;
  for (const Symbol& s : problem_.equations.symbols()) {
    if (s.kind != Symbol::Kind::kField || ops::order_of(s.derivative) == 0) continue;
    const at::Tensor values = solution.values({symbol(s)}, equations_.even_points());
    roughness +=
        std::log(values.square().mean().item<double>() + 1e-12 * std::pow(scales_.size_of(s, basis_.lengths()), 2));
  }
  return {is_unstable(solution), roughness};
}

}  // namespace palmette::pde

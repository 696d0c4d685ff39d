// A fit meets a condition too many with a jump at one end, which is too narrow to count in its error. For an equation
// a u' + ... with the residual r, the integral of r / a is the height of that jump. If the condition is on u',
// only that jumps, by r / a at the end itself.
#include "domains/pde/equations/spare_conditions.h"

#include <ATen/ATen.h>

#include "core/text.h"

namespace palmette::pde {
namespace {

/// The highest derivative of each field along an axis.
std::map<int64_t, int> orders_along(const Term& equations, int64_t axis) {
  std::map<int64_t, int> orders;
  for (const Term::Partial& p : equations.slopes) {
    if (p.by.kind == Symbol::Kind::kField)
      orders[p.by.index] = std::max<int>(orders[p.by.index], p.by.derivative[axis]);
  }
  return orders;
}

double size_of(const Expression& formula, const FieldProblem& problem, const Solution& solution) {
  return solution.values({formula}, problem.space.geometry().interior(256, 0)).square().mean().sqrt().item<double>();
}

/// Whether over a quarter of the values exceed this share of a field or of its derivative.
bool exceed(const at::Tensor& jumps, const Symbol& of, double share, const FieldProblem& problem,
            const Solution& solution) {
  const double least = 1e-9 * problem.scales.size_of(of, problem.space.geometry().lengths());
  return jumps.abs().quantile(0.75).item<double>() > std::max(share * size_of(symbol(of), problem, solution), least);
}

std::string on_a_line(const FieldProblem& problem, const Solution& solution, double accuracy) {
  const Geometry& geometry = problem.space.geometry();
  const Term& equations = *problem.equations.interior();
  const std::map<int64_t, int> orders = orders_along(equations, 0);
  int64_t needed = std::ssize(problem.space.unknowns), given = 0;
  for (const auto& [field, order] : orders) needed += order;
  for (const Collocation::Site& site : problem.equations.sites(geometry.interior(1, 0), 8, 0)) {
    const bool at_both_ends = (site.set.points.min() < site.set.points.max()).item<bool>();
    if (site.term != problem.equations.interior()) given += std::ssize(site.term->residuals) * (at_both_ends ? 2 : 1);
  }
  if (given <= needed) return "";
  const at::Tensor places =
      at::linspace(-22, 22, 1 << 15, at::kDouble).sigmoid() * (geometry.upper[0] - geometry.lower[0]);
  places[0].zero_();
  places[-1].fill_(geometry.upper[0] - geometry.lower[0]);
  const PointSet set{(places + geometry.lower[0]).unsqueeze(0)};
  for (const Term::Partial& p : equations.slopes) {
    if (p.by.kind != Symbol::Kind::kField || p.by.derivative[0] != std::max(orders.at(p.by.index), 1)) continue;
    Symbol lower = p.by;
    --lower.derivative[0];
    const at::Tensor both = solution.values({equations.residuals[p.residual], p.value}, set);
    const at::Tensor excess = (both[0] / both[1]).nan_to_num(0, 0, 0);
    if (exceed(at::trapezoid(excess, places), lower, 0.1 * accuracy, problem, solution) ||
        exceed(excess[0].abs().maximum(excess[-1].abs()), p.by, accuracy, problem, solution)) {
      return fmt::format("the equations take {}, and there are {}, which contradict each other. Leave one out",
                         counted(needed, "condition"), given);
    }
  }
  return "";
}

/// More initial and final conditions than the order in time, where the equations do not hold.
std::string in_time(const FieldProblem& problem, const Solution& solution, double accuracy) {
  const Geometry& geometry = problem.space.geometry();
  const Term& equations = *problem.equations.interior();
  const int64_t time = problem.space.dimensions() - 1;
  const std::map<int64_t, int> orders = orders_along(equations, time);
  int64_t needed = 0, given = 0;
  for (const auto& [field, order] : orders) needed += order;
  std::vector<PointSet> ends;
  for (const Collocation::Site& site : problem.equations.sites(geometry.interior(2, 0), 64, 0)) {
    if (site.term == problem.equations.interior() || site.set.size() < 2 ||
        site.set.points[time].diff().any().item<bool>())
      continue;
    given += std::ssize(site.term->residuals);
    ends.push_back(geometry.interior(256, 0));
    ends.back().points = ends.back().points.select_scatter(site.set.points[time][0].expand({256}), 0, time);
  }
  if (given <= needed) return "";
  for (const Term::Partial& p : equations.slopes) {
    if (p.by.kind != Symbol::Kind::kField || p.by.derivative[time] != std::max(orders.at(p.by.index), 1)) continue;
    for (const PointSet& end : ends) {
      const at::Tensor both = solution.values({equations.residuals[p.residual], p.value}, end);
      if (!exceed((both[0] / both[1]).nan_to_num(0, 0, 0), p.by, 5 * accuracy, problem, solution)) continue;
      return fmt::format("the equations take {} in time, and there are {}, which contradict each other. Leave one out",
                         counted(needed, "condition"), given);
    }
  }
  return "";
}

/// The conditions that equations of first order take at each point of the boundary: one for each characteristic that
/// comes in, or half of them all where some field has no derivative by time.
at::Tensor conditions_taken(const FieldProblem& problem, const Solution& solution, const PointSet& edge) {
  const Space& space = problem.space;
  const auto fields = std::ssize(space.fields);
  const at::Tensor rates = at::zeros({fields, fields, edge.size()}, at::kDouble), across = rates.clone();
  for (const Term::Partial& p : problem.equations.interior()->slopes) {
    const int64_t axis = std::ranges::find(p.by.derivative, 1) - p.by.derivative.begin();
    if (p.by.kind != Symbol::Kind::kField || axis >= space.dimensions()) continue;
    const at::Tensor factor = solution.values({p.value}, edge)[0];
    const auto row = static_cast<int64_t>(p.residual);
    if (axis < space.scope.space()) across[row][p.by.index].addcmul_(factor, edge.given[axis]);
    if (axis == space.dimensions() - 1) rates[row][p.by.index].add_(factor);
  }
  const at::Tensor flow = std::get<0>(at::linalg_solve_ex(rates.permute({2, 0, 1}), across.permute({2, 0, 1})));
  if (!flow.isfinite().all().item<bool>()) return at::full({edge.size()}, fields / 2, at::kLong);
  const at::Tensor speeds = at::real(at::linalg_eigvals(flow));
  return (speeds < -1e-9 * speeds.abs().max()).sum(1);
}

/// The largest jump of any equation's flux just inside each point of the boundary, as a share of that flux.
at::Tensor jumps_inside(const FieldProblem& problem, const Solution& solution, const PointSet& edge) {
  constexpr int64_t kPlaces = 256;
  const Geometry& geometry = problem.space.geometry();
  const Term& equations = *problem.equations.interior();
  const int64_t space = problem.space.scope.space();
  const at::Tensor normals = at::zeros_like(edge.points).slice_scatter(edge.given.slice(0, 0, space), 0, 0, space);
  const at::Tensor depths =
      at::outer(0.06 / (normals / geometry.half_sides()).norm(2, {0}), at::linspace(0, 1, kPlaces, at::kDouble).pow(4));
  const PointSet lines{(edge.points.unsqueeze(2) - normals.unsqueeze(2) * depths).flatten(1)};
  const at::Tensor residuals = solution.values(equations.residuals, lines).where(geometry.contains(lines.points), 0);
  const at::Tensor jumps = at::trapezoid(residuals.view({-1, edge.size(), kPlaces}), depths.unsqueeze(0));
  const at::Tensor fluxes = at::zeros_like(jumps);
  for (const Term::Partial& p : equations.slopes) {
    const int64_t axis = std::ranges::find(p.by.derivative, 1) - p.by.derivative.begin();
    if (p.by.kind != Symbol::Kind::kField || axis >= space) continue;
    const Symbol field{Symbol::Kind::kField, p.by.index};
    const double size =
        std::max(size_of(symbol(field), problem, solution), 1e-6 * problem.scales.size_of(field, geometry.lengths()));
    fluxes[static_cast<int64_t>(p.residual)].add_(normals[axis].abs().clamp_min(0.1),
                                                  size_of(p.value, problem, solution) * size);
  }
  return (jumps / fluxes).nan_to_num(0, 0, 0).abs().amax(0);
}

/// Equations of first order carry their fields out through the boundary, whatever a condition there asks.
std::string at_an_outflow(const FieldProblem& problem, const Solution& solution, double accuracy) {
  constexpr int64_t kFewestLines = 4;
  const Geometry& geometry = problem.space.geometry();
  if (problem.equations.order() != 1 || problem.equations.interior()->residuals.size() != problem.space.fields.size())
    return "";
  for (const Equations::Condition& condition : problem.equations.conditions()) {
    const PointSet edge = geometry.boundary(128, 0, condition.place);
    if (edge.size() < kFewestLines) continue;
    const at::Tensor given = at::zeros({edge.size()}, at::kLong), taken = conditions_taken(problem, solution, edge);
    for (const Equations::Condition& each : problem.equations.conditions())
      given.add_(geometry.selects(each.place, edge));
    const at::Tensor spare = (given > taken).nonzero().flatten();
    if (spare.numel() < kFewestLines) continue;
    const at::Tensor jumps = jumps_inside(problem, solution, edge.chosen(spare));
    if (jumps.quantile(0.75).item<double>() <= 3 * accuracy) continue;
    const auto worst = spare[jumps.argmax()].item<int64_t>();
    return fmt::format(
        "the solution meets the conditions at {} only by a jump, so they contradict the others. Give one for each "
        "flow or wave that comes in there, and none for those that leave",
        problem.space.describe(edge.points.select(1, worst)));
  }
  return "";
}

}  // namespace

std::string contradicting_conditions(const FieldProblem& problem, const Solution& solution, double accuracy) {
  if (problem.space.dimensions() == 1) return on_a_line(problem, solution, accuracy);
  if (!problem.space.has_time()) return "";  // A steady fit spreads the difference out, and its error shows that.
  const std::string text = in_time(problem, solution, accuracy);
  return text.empty() ? at_an_outflow(problem, solution, accuracy) : text;
}

}  // namespace palmette::pde

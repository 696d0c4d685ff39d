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

/// Whether a condition holds along the side of a box where a coordinate has this value.
bool has_a_condition(const FieldProblem& problem, int64_t axis, double side) {
  const Geometry& geometry = problem.space.geometry();
  return std::ranges::any_of(problem.equations.conditions(), [&](const Equations::Condition& condition) {
    return problem.equations.points_of(condition.term, geometry, 64).points[axis].eq(side).any().item<bool>();
  });
}

/// A linear equation of first order carries its field out through a side of a box, whatever a condition there asks.
std::string at_an_outflow(const FieldProblem& problem, const Solution& solution, double accuracy) {
  constexpr int64_t kLines = 32, kPlaces = 256;
  const Space& space = problem.space;
  const Geometry& geometry = space.geometry();
  const Term& equation = *problem.equations.interior();
  const auto rate = std::ranges::find_if(equation.slopes, [&](const Term::Partial& p) {
    return p.by.kind == Symbol::Kind::kField && p.by.derivative[space.dimensions() - 1] == 1;
  });
  if (space.fields.size() > 1 || equation.residuals.size() > 1 || problem.equations.order() != 1 ||
      rate == equation.slopes.end() || !problem.is_linear() || !geometry.is_box())
    return "";
  const at::Tensor depths = 0.03 * at::linspace(0, 1, kPlaces, at::kDouble).pow(4);
  for (const Term::Partial& p : equation.slopes) {
    const int64_t axis = std::ranges::find(p.by.derivative, 1) - p.by.derivative.begin();
    if (p.by.kind != Symbol::Kind::kField || axis >= space.scope.space()) continue;
    for (const auto& [side, other] :
         {std::pair(geometry.lower[axis], geometry.upper[axis]), {geometry.upper[axis], geometry.lower[axis]}}) {
      const PointSet lines{geometry.interior(kLines, 0).points.repeat_interleave(kPlaces, 1)};
      lines.points[axis].copy_((side + depths * (other - side)).repeat({kLines}));
      const auto speed = solution.values({p.value, rate->value}, lines).prod(0).mean().item<double>();
      if (speed * (side - other) <= 0 || !has_a_condition(problem, axis, side)) continue;
      const at::Tensor jumps =
          at::trapezoid(solution.values(equation.residuals, lines).view({kLines, kPlaces}), depths * (other - side));
      if (!exceed(jumps / std::max(size_of(p.value, problem, solution), 1e-300), {Symbol::Kind::kField, 0},
                  3 * accuracy, problem, solution))
        continue;
      return fmt::format(
          "the equation carries {} to {} = {:.6g}, and the condition there contradicts it. Give one only where the "
          "flow comes in",
          space.fields[0], space.scope.coordinates[axis], side);
    }
  }
  return "";
}

}  // namespace

std::string contradicting_conditions(const FieldProblem& problem, const Solution& solution, double accuracy) {
  if (problem.space.dimensions() == 1) return on_a_line(problem, solution, accuracy);
  if (!problem.space.has_time()) return "";
  const std::string text = in_time(problem, solution, accuracy);
  return text.empty() ? at_an_outflow(problem, solution, accuracy) : text;
}

}  // namespace palmette::pde

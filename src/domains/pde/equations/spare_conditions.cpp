// A fit meets a condition too many with a jump at one end, which is too narrow to count in its error. For an equation
// a u' + ... with the residual r, the integral of r / a is the height of that jump. If the condition is on u',
// only that jumps, by r / a at the end itself.
#include "domains/pde/equations/spare_conditions.h"

#include <ATen/ATen.h>

#include "core/text.h"

namespace palmette::pde {

std::string contradicting_conditions(const FieldProblem& problem, const Solution& solution, double accuracy) {
  if (problem.space.dimensions() > 1) return "";
  const Geometry& geometry = problem.space.geometry();
  const Term& equations = *problem.equations.interior();
  std::map<int64_t, int> orders;
  for (const Term::Partial& p : equations.slopes) {
    if (p.by.kind == Symbol::Kind::kField)
      orders[p.by.index] = std::max(orders[p.by.index], ops::order_of(p.by.derivative));
  }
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
  const PointSet set{(places + geometry.lower[0]).unsqueeze(0)}, even = geometry.interior(256, 0);
  for (const Term::Partial& p : equations.slopes) {
    if (p.by.kind != Symbol::Kind::kField || p.by.derivative[0] != std::max(orders[p.by.index], 1)) continue;
    Symbol lower = p.by;
    --lower.derivative[0];
    const at::Tensor both = solution.values({equations.residuals[p.residual], p.value}, set);
    const at::Tensor excess = (both[0] / both[1]).nan_to_num(0, 0, 0);
    const auto exceeds = [&](const at::Tensor& jump, const Symbol& of, double share) {
      const auto size = solution.values({symbol(of)}, even).square().mean().sqrt().item<double>();
      return jump.abs().max().item<double>() >
             std::max(share * size, 1e-9 * problem.scales.size_of(of, geometry.lengths()));
    };
    if (exceeds(at::trapezoid(excess, places), lower, 0.1 * accuracy) ||
        exceeds(at::stack({excess[0], excess[-1]}), p.by, accuracy)) {
      return fmt::format("the equations take {}, and there are {}, which contradict each other. Leave one out",
                         counted(needed, "condition"), given);
    }
  }
  return "";
}

}  // namespace palmette::pde

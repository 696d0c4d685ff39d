// Near r = 0, a u_rr + b u_r with p = r b / a >= 1 has the solutions 1 and r^(1 - p) or log r. The second is unbounded,
// so a value at r = 0 selects nothing. A fit meets it all the same, with a small residual R. By Green's
// function, that residual has moved u(0) by the integral of (R / a) r (1 - (r / L)^(p - 1)) / (p - 1) up to L.
#include "domains/pde/equations/singular_values.h"

#include <ATen/ATen.h>

#include <cfloat>

#include "core/require.h"

namespace palmette::pde {
namespace {

/// Points that lead from one at an end of an axis through the region, at distances that grow by a constant factor.
struct Ray {
  static constexpr int64_t kPoints = 4096;
  static constexpr double kNearest = 1e-10, kFarthest = 0.999;  // As shares of the axis.

  Ray(const Geometry& geometry, const PointSet& start, int64_t along, double sense)
      : axis(along),
        inward(sense),
        distances(at::logspace(std::log10(kNearest), std::log10(kFarthest), kPoints, 10, at::kDouble) *
                  (geometry.upper[axis] - geometry.lower[axis])),
        set{start.points.repeat({1, kPoints})} {
    set.points[axis].add_(distances, inward);
    set = set.slice(0, geometry.contains(set.points).cumprod(0).sum().item<int64_t>());
    distances = distances.slice(0, 0, set.size());
  }

  int64_t axis;
  double inward;
  at::Tensor distances;
  PointSet set;
};

/// How far the residuals on a ray have moved a field's value at its start. It is 0 unless the start is such a point.
double forced_change(const Term& equations, const Solution& solution, const Symbol& field, const Ray& ray,
                     const Space& space) {
  Symbol first = field, second = field;
  first.derivative[ray.axis] = 1;
  second.derivative[ray.axis] = 2;
  const auto nearest = [](const at::Tensor& x) { return x[0].item<double>(); };
  for (const Term::Partial& a : equations.slopes) {
    if (a.by != second) continue;
    const PointSet start = ray.set.slice(0, 1);
    const at::Tensor first_leading = solution.values({a.value}, start)[0];
    double p = 0, rest = 0;  // Terms in u or u_t that are as singular change the exponents.
    for (const Term::Partial& b : equations.slopes) {
      if (b.residual != a.residual || b.by.kind != field.kind || b.by.index != field.index) continue;
      const double ratio = nearest(solution.values({b.value}, start)[0] / first_leading) * nearest(ray.distances);
      const int by_time = space.has_time() ? b.by.derivative[space.dimensions() - 1] : 0;
      if (b.by == first) p = ratio * ray.inward;
      if (ops::order_of(b.by.derivative) == by_time) rest += std::abs(ratio) * nearest(ray.distances);
    }
    if (!(p > 0.999 && p < 1e3 && rest < 1e-6)) continue;
    const at::Tensor depth = (ray.distances[-1] / ray.distances).log();
    const double excess = std::max(p - 1, 1e-9);
    const at::Tensor green = -ray.distances * (-excess * depth).expm1() / excess;
    const at::Tensor both = solution.values({equations.residuals[a.residual], a.value}, ray.set);
    return std::abs(at::trapezoid(both[0] / both[1] * green, ray.distances).item<double>()) + DBL_MIN;
  }
  return 0;
}

}  // namespace

std::string unreachable_value(const FieldProblem& problem, const Solution& solution, double accuracy) {
  constexpr int64_t kRays = 8;
  const Geometry& geometry = problem.space.geometry();
  for (const Equations::Condition& condition : problem.equations.conditions()) {
    const Term& term = *condition.term;
    if (term.slopes.size() != 1 || term.has_derivatives() || term.slopes[0].by.kind != Symbol::Kind::kField) continue;
    const Symbol& field = term.slopes[0].by;
    const PointSet edge = problem.equations.points_of(condition.term, geometry, 256);
    for (int64_t side = 0; side < 2 * problem.space.scope.space(); ++side) {
      const int64_t axis = side / 2;
      const bool is_low = side % 2 == 0;
      const at::Tensor ends = (edge.points[axis] == (is_low ? geometry.lower : geometry.upper)[axis]).nonzero();
      for (const at::Tensor& which : ends.slice(0, 0, kRays).unbind()) {
        const PointSet start = edge.chosen(which);
        const Ray ray(geometry, start, axis, is_low ? 1 : -1);
        if (ray.set.size() < 2) continue;
        const double forced = forced_change(*problem.equations.interior(), solution, field, ray, problem.space);
        if (forced == 0) continue;
        const at::Tensor miss = solution.values({term.residuals[0], term.slopes[0].value}, start);
        const at::Tensor found =
            solution.values({symbol(field)}, {at::cat({start.points, geometry.interior(256, 0).points}, 1)});
        const auto size = found.abs().max().item<double>(), range = (found.max() - found.min()).item<double>();
        const double gap = forced + (miss[0] / miss[1]).abs().item<double>();
        if (gap <= std::clamp(0.1 * range, 1e-6 * size, std::max(accuracy, 1e-6) * size)) continue;
        return fmt::format(
            "{} cannot hold at {}. The equation is singular there, so its other conditions already fix that value. "
            "Give a slope of 0 there, or for a wire or a small source, begin the domain at its radius",
            condition.text, problem.space.describe(start.points.select(1, 0)));
      }
    }
  }
  return "";
}

}  // namespace palmette::pde

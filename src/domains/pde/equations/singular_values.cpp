// Near r = 0, a u_rr + b u_r with p = r b / a >= 1 has the solutions 1 and r^(1 - p) or log r. The second is unbounded,
// so a value at r = 0 selects nothing. A fit meets it all the same, with a small residual R. By Green's function, that
// residual has moved u(0) by the integral of (R / a) r (1 - (r / L)^(p - 1)) / (p - 1) up to L. The slope at r = 0 is
// not free either, since the equation there is b u_r + ... = 0. With an angle, all this holds of the mean around the
// axis. A term a q u / r^2 fixes u(0) itself, and leaves the slope free only if r is a solution, as for Bessel's J1.
#include "domains/pde/equations/singular_values.h"

#include <ATen/ATen.h>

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

/// What an equation says of a field at such a point.
struct SingularPoint {
  double forced_change;    ///< How far the residuals have moved its value.
  double slope;            ///< The only one that it allows.
  bool has_angle = false;  ///< The change is then overstated in a wedge, whose sides take up much of it.
};

Symbol derived(Symbol field, int64_t axis, int order) {
  field.derivative = {};
  field.derivative[axis] = order;
  return field;
}

/// Nothing if the ray starts at any other point.
std::optional<SingularPoint> singular_point(const Term& equations, const Solution& solution, const Symbol& field,
                                            const Ray& ray) {
  const PointSet start = ray.set.slice(0, 1);
  const auto at_start = [&](const Expression& formula) { return solution.values({formula}, start).item<double>(); };
  const auto nearest = ray.distances[0].item<double>();
  for (const Term::Partial& a : equations.slopes) {
    if (a.by != derived(field, ray.axis, 2)) continue;
    double first = 0, q = 0, angular = 0;
    for (const Term::Partial& b : equations.slopes) {
      if (b.residual != a.residual || b.by.kind != field.kind || b.by.index != field.index) continue;
      if (b.by == derived(field, ray.axis, 1)) first = at_start(b.value);
      if (b.by.derivative[ray.axis] != 0) continue;
      (b.by == field ? q : angular) += at_start(b.value) / at_start(a.value) * nearest * nearest;
    }
    const double p = first / at_start(a.value) * nearest * ray.inward, excess = std::max(p - 1, 1e-9);
    if (!(p > 0.999 && p < 1e3)) continue;
    const Expression& residual = equations.residuals[a.residual];
    const double slope = at_start(symbol(derived(field, ray.axis, 1)));
    if (std::abs(q) > 1e-6) {
      return SingularPoint{std::abs(at_start(residual) / at_start(a.value) * nearest * nearest / q),
                           std::abs(p + q) < 1e-3 ? slope : 0};
    }
    const at::Tensor green = -ray.distances * (-excess * (ray.distances[-1] / ray.distances).log()).expm1() / excess;
    const bool has_angle = std::abs(angular) > 1e-6;
    const at::Tensor both = solution.values({residual, a.value}, ray.set);
    return SingularPoint{std::abs(at::trapezoid(both[0] / both[1] * green, ray.distances).item<double>()),
                         has_angle ? 0 : slope - at_start(residual) / first, has_angle};
  }
  return std::nullopt;
}

/// Whether a condition on one field's value, or on its slope along the ray, asks for what the point does not allow.
bool contradicts(const Term& condition, const PointSet& start, const Ray& ray, const FieldProblem& problem,
                 const Solution& solution, double accuracy) {
  const Symbol field = derived(condition.slopes[0].by, ray.axis, 0), slope = derived(field, ray.axis, 1);
  const auto point = singular_point(*problem.equations.interior(), solution, field, ray);
  if (!point) return false;
  const auto at_start = [&](const Expression& formula) { return solution.values({formula}, start).item<double>(); };
  std::map<Symbol, double> factors;
  for (const Term::Partial& p : condition.slopes) factors[p.by] = at_start(p.value);
  const at::Tensor found =
      solution.values({symbol(field)}, {at::cat({start.points, problem.space.geometry().interior(256, 0).points}, 1)});
  const auto size = found.abs().max().item<double>(), range = (found.max() - found.min()).item<double>();
  const double miss = at_start(condition.residuals[0]);
  if (factors[slope] == 0) {
    return !condition.has_derivatives() && factors[field] != 0 &&
           point->forced_change + std::abs(miss / factors[field]) >
               std::clamp(0.1 * range, 1e-6 * size, (point->has_angle ? 1 : std::max(accuracy, 1e-6)) * size);
  }
  // No flux passes such a point, so a slope of 0 is true in effect, as at the tip of a tapering fin.
  const double wanted = at_start(symbol(slope)) - miss / factors[slope];
  return std::min(std::abs(wanted), std::abs(wanted - point->slope)) * ray.distances[-1].item<double>() >
         std::max(0.02 * range, 1e-6 * size);
}

}  // namespace

std::string unreachable_condition(const FieldProblem& problem, const Solution& solution, double accuracy) {
  constexpr int64_t kRays = 8;
  const Geometry& geometry = problem.space.geometry();
  for (const Equations::Condition& condition : problem.equations.conditions()) {
    const Term& term = *condition.term;
    const auto is_of_one_field = [&](const Term::Partial& p) {
      return p.by.kind == Symbol::Kind::kField && p.by.index == term.slopes[0].by.index;
    };
    if (term.slopes.empty() || !std::ranges::all_of(term.slopes, is_of_one_field)) continue;
    const PointSet edge = problem.equations.points_of(condition.term, geometry, 256);
    for (int64_t side = 0; side < 2 * problem.space.scope.space(); ++side) {
      const int64_t axis = side / 2;
      const bool is_low = side % 2 == 0;
      const at::Tensor ends = (edge.points[axis] == (is_low ? geometry.lower : geometry.upper)[axis]).nonzero();
      for (const at::Tensor& which : ends.slice(0, 0, kRays).unbind()) {
        const PointSet start = edge.chosen(which);
        const Ray ray(geometry, start, axis, is_low ? 1 : -1);
        if (ray.set.size() < 2 || !contradicts(term, start, ray, problem, solution, accuracy)) continue;
        return fmt::format(
            "{} cannot hold at {}. The equation is singular there, so its other conditions already fix the value and "
            "the slope. Give a slope of 0 there, or for a wire or a small source, begin the domain at its radius",
            condition.text, problem.space.describe(start.points.select(1, 0)));
      }
    }
  }
  return "";
}

}  // namespace palmette::pde

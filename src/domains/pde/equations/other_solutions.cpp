#include "domains/pde/equations/other_solutions.h"

#include <ATen/ATen.h>

#include "core/require.h"
#include "domains/pde/equations/blind_spots.h"

namespace palmette::pde {
namespace {

/// A solution with one field u replaced by factor u + shift. The shift may have an entry for each point.
class Changed final : public Solution {
 public:
  Changed(const Solution& solution, int64_t field, double factor, at::Tensor shift)
      : solution_(solution), field_{Symbol::Kind::kField, field}, factor_(factor), shift_(std::move(shift)) {}

  [[nodiscard]] Values at(const std::set<Symbol>& fitted, const at::Tensor& points) const override {
    Values all = solution_.at(fitted, points);
    for (auto& [s, values] : all) {
      if (s.kind == field_.kind && s.index == field_.index) values = values * factor_;
      if (s == field_) values = values + shift_;
    }
    return all;
  }

 private:
  const Solution& solution_;
  Symbol field_;
  double factor_;
  at::Tensor shift_;
};

double size_of(const FieldProblem& problem, int64_t field) {
  return std::hypot(problem.scales.centres[field], problem.scales.sizes[field]);
}

/// Whether a change of the field grows the faster, the smaller it is, as from y = 0 in y' = sqrt(y).
bool may_leave_its_rest(const FieldProblem& problem, const Solution& solution, int64_t field, const PointSet& set) {
  const auto rates = [&](double share) {
    return growth_rates(
        problem, Changed(solution, field, 1, at::scalar_tensor(share * size_of(problem, field), at::kDouble)), set);
  };
  return std::ranges::any_of(std::array{1.0, -1.0}, [&](double sign) {
    const at::Tensor near = rates(1e-12 * sign);
    const at::Tensor runs_away =
        (near * problem.space.geometry().lengths().back() > 1) & (near > 2 * rates(1e-6 * sign).abs());
    return runs_away.mean(at::kDouble).item<double>() > 0.1;
  });
}

/// Whether every residual keeps its size when the field changes its sign.
bool is_even_in(const FieldProblem& problem, const Solution& solution, int64_t field, const PointSet& set) {
  const Changed mirrored(solution, field, -1, at::zeros({}, at::kDouble));
  const auto holds = [&](const Collocation::Site& site) {
    const at::Tensor own = solution.values(site.term->residuals, site.set).abs_();
    return (mirrored.values(site.term->residuals, site.set).abs_() <= 1.001 * own).all().item<bool>();
  };
  return std::ranges::all_of(problem.equations.sites(set, 64, 0), holds) &&
         std::ranges::all_of(problem.measured, holds);
}

/// The least positive value of a field that satisfies its equation at a point, if it has no derivatives or conditions.
/// An angle, which has any number of them, gets none.
std::optional<double> positive_root(const FieldProblem& problem, const Solution& solution, int64_t field,
                                    const PointSet& set) {
  constexpr int64_t kTrials = 1 << 13, kMostRoots = 4;  // Solution::values takes so many points in one piece.
  const Symbol value{Symbol::Kind::kField, field};
  const Term& interior = *problem.equations.interior();
  std::set<size_t> equations;
  for (const Equations::Sites& sites : {problem.equations.sites(set, 64, 0), problem.measured}) {
    for (const Collocation::Site& site : sites) {
      for (const Term::Partial& p : site.term->slopes) {
        if (p.by.kind != value.kind || p.by.index != field) continue;
        if (p.by != value || site.term != problem.equations.interior()) return std::nullopt;
        const std::set<Symbol> used = symbols_in(interior.residuals[p.residual]);
        if (std::ranges::none_of(used, [](const Symbol& s) { return ops::order_of(s.derivative) > 0; }))
          equations.insert(p.residual);
      }
    }
  }
  if (equations.size() != 1) return std::nullopt;
  const at::Tensor trials = at::logspace(-16, 8, kTrials, 10, at::kDouble) * size_of(problem, field);
  const at::Tensor misses =
      Changed(solution, field, 0, trials)
          .values({interior.residuals[*equations.begin()]}, {set.points.slice(1, 0, 1).repeat({1, kTrials})})[0];
  const auto from = [&](int64_t first) { return misses.narrow(0, first, kTrials - 2); };
  // It falls towards a root, and rises towards a pole.
  const at::Tensor roots = ((from(1) * from(2) < 0) & (from(1).abs() <= from(0).abs())).nonzero();
  if (roots.numel() == 0 || roots.numel() > kMostRoots) return std::nullopt;
  return trials[roots[0].item<int64_t>() + 1].item<double>();
}

}  // namespace

std::string likelier_solution(const FieldProblem& problem, const Solution& solution) {
  if (problem.is_linear()) return "";
  const PointSet set = problem.space.geometry().interior(64, 0);
  bool is_zero = true;
  for (int64_t field = 0; const std::string& name : problem.space.fields) {
    const at::Tensor values = solution.values({symbol({Symbol::Kind::kField, field})}, set)[0];
    is_zero &= values.abs().max().item<double>() < 1e-9 * size_of(problem, field);
    if (!problem.state().empty() && may_leave_its_rest(problem, solution, field, set))
      return fmt::format(
          "{} stays at rest, but its equation also lets it leave at any time. Start it a little away from that value",
          name);
    if (problem.start == nullptr && values.lt(0).all().item<bool>()) {
      if (const std::optional<double> root = positive_root(problem, solution, field, set)) {
        return fmt::format(
            "{0} is negative, but at {1} its equation also has the root {2:.3g}. Choose one with task.guess", name,
            problem.space.describe(set.points.select(1, 0)), *root);
      }
      if (is_even_in(problem, solution, field, set))
        return fmt::format("{0} is negative, and -{0} is a solution too. Choose one with task.guess", name);
    }
    ++field;
  }
  if (!is_zero || problem.space.has_time() || !problem.measured.empty()) return "";
  if (problem.start != nullptr)
    return "from task.guess, the search has fallen to zero, which solves this too. Try a larger guess";
  return "zero solves this whatever else does, as it does a column past buckling. To find another state, give its "
         "rough shape and size in task.guess";
}

}  // namespace palmette::pde

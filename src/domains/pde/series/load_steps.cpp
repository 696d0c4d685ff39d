#include "domains/pde/series/load_steps.h"

#include <ATen/ATen.h>

namespace palmette::pde {

std::optional<Series> by_load_steps(const FieldProblem& problem, const SeriesBasis& basis, const Scales& scales,
                                    double& work) {
  constexpr int kMostSystems = 150;
  constexpr double kContraction = 0.35, kConverged = 0.01;  // Of a correction, beside the last and beside the first.
  const SeriesEquations equations(problem, basis, nullptr);
  Series series = Series::first_guess(problem, basis);
  const at::Tensor load = equations.residuals(series);
  const at::Tensor units = at::tensor(scales.sizes, at::kDouble).repeat_interleave(basis.size());
  int systems = 0;
  const auto corrected = [&](Series trial, double share) -> std::optional<Series> {
    for (double first = 0, last = INFINITY; systems++ < kMostSystems;) {
      const at::Tensor residuals = equations.residuals(trial) - (1 - share) * load;
      if (!residuals.isfinite().all().item<bool>()) break;
      const Linearized system = equations.linearize(trial, scales);
      work += system.work();
      const at::Tensor change = system.steps((residuals * system.row_weights).unsqueeze(0))[0];
      const auto size = (change / units).norm().item<double>();
      if (!(size < kContraction * last)) break;
      trial.weights = trial.weights + change;
      first = std::max(first, last = size);
      if (size <= kConverged * first) return trial;
    }
    return std::nullopt;
  };
  for (double reached = 0, step = 1; systems < kMostSystems;) {
    step = std::min(step, 1 - reached);
    if (const std::optional<Series> next = corrected(series, reached + step)) {
      if (step == 1 - reached) return next;
      std::tie(series, reached, step) = std::tuple(*next, reached + step, 2 * step);
    } else {
      step /= reached > 0 ? 3 : 10;
    }
  }
  return std::nullopt;
}

}  // namespace palmette::pde

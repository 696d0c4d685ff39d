// Local search among the levels, and least squares for the scales, in turn.
#include <ATen/ATen.h>

#include "compress/rounding/rounder.h"
#include "ops/dense/matmul.h"
#include "ops/packed/grid_moves.h"

namespace palmette::compress {
namespace {

/// Moves each span's scale to its best stored value, given the others. With u the span's levels times their steps, a
/// change d of the scale changes the loss by d^2 u G u^T - 2 d u c^T.
void refit_scales(const RoundingProblem& problem, RoundedMatrix& matrix, const at::Tensor& correlations) {
  const RoundedMatrix unscaled{.codes = matrix.codes, .steps = matrix.steps, .scales = at::ones_like(matrix.scales)};
  const at::Tensor units = unscaled.values(problem.grid), &gram = problem.inputs.gram();
  const int64_t size = units.size(1) / matrix.scales.size(1);
  for (int64_t span = 0; span < matrix.scales.size(1); ++span) {
    const auto own = [&](const at::Tensor& x, int64_t axis = 1) { return x.narrow(axis, span * size, size); };
    const at::Tensor u = own(units), scale = matrix.scales.narrow(1, span, 1);
    const at::Tensor curvature = ops::matmul(u, own(own(gram, 0))).mul_(u).sum(1, true);
    const at::Tensor slope = (u * own(correlations)).sum(1, true);
    const at::Tensor best = problem.grid.stored(scale + (slope / curvature).nan_to_num_(0, 0, 0));
    ops::matmul_into(correlations, u * (scale - best), ops::PackedMatrix(own(gram, 0)), {.accumulate = true});
    scale.copy_(best);
  }
}

void search_grid(const RoundingProblem& problem, const Options& options, RoundedMatrix& matrix) {
  const Grid& grid = problem.grid;
  const at::Tensor& gram = problem.inputs.gram();
  const at::Tensor correlations = ops::matmul(problem.weight - matrix.values(grid), gram);
  for (int64_t round = 0; round < options.integer("rounds"); ++round) {
    ops::apply_best_moves({gram, grid.level_tensor(gram.device()), matrix.group_scales(), problem.kept}, matrix.codes,
                          correlations);
    refit_scales(problem, matrix, correlations);
  }
}

const bool kGridSearchRegistered = register_rounder(
    {.name = "grid-search",
     .summary = "Moves single weights and pairs to a neighbouring level while that gains, and refits the scales.",
     .options = {count_option("rounds", 2, "Of moves and then scales.", 1, 100)},
     .fidelity = Fidelity::kInvariant,
     .evidence = "It never raises the loss, and on short rows it comes near the best that brute force finds."},
    {.run = search_grid, .refines = true});

}  // namespace
}  // namespace palmette::compress

// Plain rounding, which knows nothing of the inputs.
#include <ATen/ATen.h>

#include "compress/rounding/rounder.h"
#include "compress/rounding/scale_trials.h"
#include "ops/packed/rounding.h"

namespace palmette::compress {
namespace {

void round_to_nearest(const RoundingProblem& problem, const Options& /*options*/, RoundedMatrix& matrix) {
  const Grid& grid = problem.grid;
  matrix = blank_matrix(grid, problem.weight);
  const at::Tensor weights = (problem.kept.defined() ? problem.weight * problem.kept : problem.weight)
                                 .view({problem.weight.size(0), matrix.scales.size(1), -1, grid.group});
  const auto unit = [](const at::Tensor& x) { return x.defined() ? x.unsqueeze(2).unsqueeze(3) : x; };
  const StoredScaling stored(grid, covering(grid, weights, 3), {unit(matrix.scales), unit(matrix.offsets)});
  (grid.has_steps() ? matrix.steps : matrix.scales).copy_(stored.numbers.scales.flatten(1));
  if (grid.offsets) (grid.has_steps() ? matrix.offset_steps : matrix.offsets).copy_(stored.numbers.offsets.flatten(1));
  const at::Tensor levels = ((weights - stored.effect.offsets) / stored.effect.scales).nan_to_num_(0, 0, 0);
  matrix.codes.copy_(ops::nearest_codes(levels.flatten(1), grid.level_tensor(levels.device())));
}

const bool kNearestRegistered = register_rounder(
    {.name = "nearest",
     .summary = "Scales each group by its largest weight, and takes the nearest level.",
     .fidelity = Fidelity::kCode,
     .evidence = "Gives the values of the gguf package for Q4_0, Q5_0 and Q8_0, but where rounding a scale to 16 bits "
                 "changes which level is nearest."},
    {.run = round_to_nearest, .needs_gram = false});

}  // namespace
}  // namespace palmette::compress

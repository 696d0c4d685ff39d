// The Frank-Wolfe method on a relaxed pruning mask.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace palmette::ops {

/// Minimise tr((W - W M) G (W - W M)^T) over 0 <= M <= 1, with M = 1 on `frozen`, where each run of `group` entries in
/// row-major order sums to at most what it does in `start`. The tensors are contiguous.
struct MaskRelaxation {
  at::Tensor gram;
  at::Tensor weight;
  at::Tensor start;  ///< A feasible mask that contains `frozen`.
  at::Tensor frozen;
  int64_t group;  ///< A divisor of the width, or the whole matrix.
  int64_t steps;
  double tolerance;  ///< Stop when the loss is within this share of the best lower bound, row by row if rows are apart.
  std::function<void()> heartbeat = [] {};  ///< Called at each step if the rows are coupled.
};

struct RelaxedMask {
  at::Tensor mask;     ///< M.
  double lower_bound;  ///< On the loss of every feasible M.
  double mean_steps;
};

/// Frank-Wolfe with the step 2 / (t + 2).
RelaxedMask relax_mask(const MaskRelaxation& problem);

/// The reference for relax_mask, with a dense product for each step.
RelaxedMask relax_mask_reference(const MaskRelaxation& problem);

/// Marks the `counts[g]` largest scores in each run g of `group` entries. On ties the first wins.
at::Tensor largest_in_groups(const at::Tensor& scores, int64_t group, const at::Tensor& counts);

}  // namespace palmette::ops

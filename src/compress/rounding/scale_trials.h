// The scales and offsets that are worth trying for a group of weights.
#pragma once

#include "compress/rounding/grid.h"

namespace palmette::compress {

/// Scales and offsets, of one shape. The offsets are zeros on a grid without them.
struct Scaling {
  at::Tensor scales, offsets;
};

/// The scaling that just covers each group, where groups run along the axis `along`, which stays with the size 1.
Scaling covering(const Grid& grid, const at::Tensor& weights, int64_t along);

/// About `count` scalings [trials, outputs] on either side of the covering one, for weights [group, outputs].
Scaling trial_scalings(const Grid& grid, const at::Tensor& weights, int64_t count);

/// A matrix whose tensors are allocated for this weight. On a grid with steps, it has its scales and offsets already.
RoundedMatrix blank_matrix(const Grid& grid, const at::Tensor& weight);

/// What a grid stores in place of a wanted scaling.
struct StoredScaling {
  /// `units` are the span's scale and offset, if the grid has steps.
  StoredScaling(const Grid& grid, const Scaling& wanted, const Scaling& units);

  Scaling numbers;  ///< The steps, or on a grid without them the floats.
  Scaling effect;
};

}  // namespace palmette::compress

// Local search on a grid: SparseSwaps with steps to a neighbouring level in place of swaps.
#pragma once

#include <ATen/core/Tensor.h>

namespace palmette::ops {

/// Rows Q on a grid, whose loss is (w - q) G (w - q)^T.
struct GridMoves {
  at::Tensor gram;    ///< G
  at::Tensor levels;  ///< Rising.
  at::Tensor scales;  ///< [outputs, groups]
  at::Tensor kept;    ///< If defined, only these entries may move.
};

/// Moves single entries and pairs to a neighbouring level while that lowers a row's loss. It updates the uint8 `codes`,
/// and `correlations` = (W - Q) G. The search runs on the CPU, wherever the tensors are.
void apply_best_moves(const GridMoves& search, const at::Tensor& codes, const at::Tensor& correlations);

}  // namespace palmette::ops

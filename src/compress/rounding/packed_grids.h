// The grids of the packed format.
#pragma once

#include "compress/rounding/rounder.h"
#include "ops/packed/panel_matrix.h"

namespace palmette::compress {

/// The grids with masks for a layer's weight. They have the chain's sparsity, or else that of a weight that is pruned
/// already. For any other, they are those of a `type` with masks, or else some that may beat the smallest dense grids.
/// Their number is always the same.
std::vector<Grid> masked_grids(const at::Tensor& weight, const RoundingChain& chain, const Grid* type);

/// The matrix must be on the CPU.
ops::PanelMatrix packed_matrix(const Grid& grid, const RoundedMatrix& matrix, int64_t inputs);
int64_t packed_bytes(const Grid& grid, int64_t outputs, int64_t inputs);

}  // namespace palmette::compress

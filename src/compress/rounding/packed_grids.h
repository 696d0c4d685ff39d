// The grids of the packed format.
#pragma once

#include "compress/rounding/rounder.h"
#include "ops/packed/panel_matrix.h"

namespace palmette::compress {

/// The grids with masks for a layer's weight. They have the chain's sparsity, or else that of a weight that is pruned
/// already. For any other, they are those of a `type` with masks, or else some that may beat the smallest dense grids.
/// Their number is always the same.
std::vector<Grid> masked_grids(const at::Tensor& weight, const RoundingChain& chain, const Grid* type);

/// Grids for a table of tokens, whose first rows keep six bits. A vocabulary begins with its commonest tokens: a
/// twelfth of them take about 70% of the loss.
std::vector<Grid> two_tier_grids(int64_t outputs);

/// Rounds the rows of a matrix that have these indices, on a grid that may have two tiers.
RoundedMatrix round_rows(const RoundingChain& chain, const at::Tensor& rows, const at::Tensor& indices,
                         const LayerInputs& inputs, const Grid& grid, const at::Tensor& kept = {});

/// The matrix must be on the CPU.
ops::PanelMatrix packed_matrix(const Grid& grid, const RoundedMatrix& matrix, int64_t inputs);
int64_t packed_bytes(const Grid& grid, int64_t outputs, int64_t inputs);

}  // namespace palmette::compress

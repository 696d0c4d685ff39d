// What each grid would cost a model, if one matrix were rounded to it.
#pragma once

#include "compress/blocks/round_block.h"

namespace palmette::compress {

/// How a model's loss depends on one matrix. An error D adds about sum_i importance_i sum_t influence_t (D_i x_t)^2.
struct Sensitivity {
  at::Tensor inputs;      ///< x, [tokens, inputs]
  at::Tensor influence;   ///< [tokens]
  at::Tensor importance;  ///< [outputs]
  /// Returns these rows of the matrix, in float32.
  std::function<at::Tensor(const at::Tensor&)> rows;
};

/// Rounds a sample of the rows to each grid, and returns that sum for tokens that the rounding has not seen.
std::vector<double> grid_losses(const Sensitivity& matrix, std::span<const Grid> grids, const RoundingRecipe& recipe);

}  // namespace palmette::compress

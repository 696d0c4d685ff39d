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

/// What one matrix has seen in some passes, with the squares of the gradients at its outputs.
struct Observations {
  /// Takes the gradient [tokens, outputs] for the earliest inputs that have none yet.
  void add_gradient(const at::Tensor& gradient);
  void add_importance(const at::Tensor& more);
  /// Its sum is `factor` times that of (gradient . error)^2, without the products of different terms.
  [[nodiscard]] Sensitivity sensitivity(double factor, std::function<at::Tensor(const at::Tensor&)> rows) const;

  std::vector<at::Tensor> inputs, influence;
  at::Tensor importance;
};

/// Rounds a sample of the rows to each grid, and returns that sum for tokens that the rounding has not seen.
std::vector<double> grid_losses(const Sensitivity& matrix, std::span<const Grid> grids, const RoundingRecipe& recipe);

}  // namespace palmette::compress

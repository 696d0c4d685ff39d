// What an error in one matrix costs a model.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <functional>
#include <vector>

namespace palmette::compress {

/// How a model's loss depends on one matrix. An error D adds about sum_i importance_i sum_t influence_t (D_i x_t)^2.
struct Sensitivity {
  at::Tensor inputs;      ///< x, [tokens, inputs]
  at::Tensor influence;   ///< [tokens]
  at::Tensor importance;  ///< [outputs]
  /// Returns these rows of the matrix, in float32.
  std::function<at::Tensor(const at::Tensor&)> rows;
  /// If its outputs are those of attention heads: the Gram matrices of their gradients, [heads, width, width], from
  /// the even and the odd passes.
  std::array<at::Tensor, 2> head_grams;
};

/// What one matrix has seen in some passes, with the squares of the gradients at its outputs.
struct Observations {
  /// Takes the gradient [tokens, outputs] for the earliest inputs that have none yet.
  void add_gradient(const at::Tensor& given);
  void add_importance(const at::Tensor& more);
  /// Its sum is `factor` times that of (gradient . error)^2, without the products of different terms.
  [[nodiscard]] Sensitivity sensitivity(double factor, std::function<at::Tensor(const at::Tensor&)> rows) const;

  std::vector<at::Tensor> inputs, influence;
  at::Tensor importance;
  int64_t head_width = 0;  ///< If its outputs are those of attention heads.
  std::array<at::Tensor, 2> head_grams;
};

/// Some rows of a matrix to try things on, and the tokens to do it with. Other tokens judge the results.
class RowSample {
 public:
  /// Whether the matrix has met enough tokens.
  static bool can_draw(const Sensitivity& matrix) { return matrix.inputs.size(0) >= kEvery; }

  /// The matrix must outlive it.
  explicit RowSample(const Sensitivity& matrix);

  /// For each of some stand-ins for the rows, the Sensitivity's sum if the whole matrix were treated alike.
  [[nodiscard]] std::vector<double> losses(const std::vector<at::Tensor>& results) const;

  at::Tensor indices, rows;
  at::Tensor gram;
  int64_t tokens;  ///< Those of the Gram matrix.

 private:
  static constexpr int64_t kRows = 32, kEvery = 4;  // One token in so many is held out.

  const Sensitivity& matrix_;
};

}  // namespace palmette::compress

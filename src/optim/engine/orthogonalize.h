#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <vector>

namespace palmette::optim {

/// A polynomial iteration that orthogonalises a matrix U. X starts as U / (margin |U| + floor). Each triple is one step
/// X <- (a + b A + c A^2) X, with A = X X^T.
struct Iteration {
  std::vector<std::array<double, 3>> steps;
  double margin;
  double floor;
};

/// The Newton-Schulz iteration, which takes normalised singular values in [0.01, 1] to [0.68, 1.13].
Iteration newton_schulz();
/// The Polar Express iteration, which takes them to [0.86, 1.14] (Amsel et al. 2025, arXiv:2505.16932).
Iteration polar_express(double margin = 1.02);

/// The iteration's result for a matrix, computed on its small Gram matrix alone.
at::Tensor orthogonalize(const at::Tensor& matrix, const Iteration& iteration);

/// Runs the iteration as its formula is written, with every product rounded to `type`.
at::Tensor orthogonalize_reference(const at::Tensor& matrix, const Iteration& iteration, at::ScalarType type);

/// Runs the iteration on a stack of matrices, in batched products.
at::Tensor orthogonalize_batch(const at::Tensor& stack, const Iteration& iteration, at::ScalarType type);

}  // namespace palmette::optim

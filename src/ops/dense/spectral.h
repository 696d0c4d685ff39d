#pragma once

#include <ATen/core/Tensor.h>

namespace palmette::ops {

/// Solves with A + shift I for many shifts, from one eigendecomposition of a positive semidefinite A. It suits a GPU,
/// where factorisations are slow beside products in float16. Those leave an error of about a thousandth of a row over
/// the shift, spread over all directions. The twin is at::cholesky_solve.
class SpectralSolver {
 public:
  /// Whether it is the way for a Gram matrix, however that is then scaled and shifted.
  static bool suits(const at::Tensor& gram);

  explicit SpectralSolver(const at::Tensor& matrix);

  /// rows <- rows (A + shift I)^-1.
  void solve(const at::Tensor& rows, double shift) const;

 private:
  at::Tensor values_, vectors_;
};

}  // namespace palmette::ops

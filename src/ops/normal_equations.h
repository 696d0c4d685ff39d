#pragma once

#include <ATen/core/Tensor.h>

namespace palmette::ops {

/// (A A^T + shift I) z = b, for several shifts. In float64 on the CPU only the lower triangle is formed, by the
/// kernels.
class NormalEquations {
 public:
  /// One of A's strides is 1.
  explicit NormalEquations(const at::Tensor& a);

  /// False if the matrix is not positive definite, to rounding.
  [[nodiscard]] bool factor(double shift);
  [[nodiscard]] at::Tensor solve(const at::Tensor& b) const;

 private:
  int64_t size_;
  bool tuned_;
  at::Tensor gram_, lower_;
};

}  // namespace palmette::ops

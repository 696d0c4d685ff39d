#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace palmette::ops {

/// Solves (A A^T + shift I) z = b, for several shifts. In float64 on the CPU only the lower triangle is formed, by the
/// kernels.
class NormalEquations {
 public:
  /// Forms A A^T. One of A's strides is 1. If other processes have more of its columns, `total` adds up their products
  /// in place.
  explicit NormalEquations(const at::Tensor& a, const std::function<void(const at::Tensor&)>& total = {});

  /// Factors the matrix at this shift. Returns false if it is not positive definite, to rounding.
  [[nodiscard]] bool factor(double shift);
  [[nodiscard]] at::Tensor solve(const at::Tensor& b) const;

 private:
  int64_t size_;
  bool tuned_;
  at::Tensor gram_, lower_;
};

}  // namespace palmette::ops

#pragma once

#include "domains/pde/splines/spline.h"

namespace palmette::pde {

/// A spline of one function without periodic axes, evaluated in tensor operations so that a device need not be waited
/// for.
class DeviceSpline {
 public:
  explicit DeviceSpline(const Spline& spline);

  /// Returns [count] for float64 points [axes, count].
  [[nodiscard]] at::Tensor at(const ops::Derivative& by, const at::Tensor& points) const;

 private:
  std::vector<Knots> axes_;
  std::vector<at::Tensor> knots_;  // Each axis's breaks, with `degree` more copies of each end.
  at::Tensor coefficients_;
};

}  // namespace palmette::pde

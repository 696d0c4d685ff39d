#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace palmette::pde {

/// The states of a march that are needed to interpolate all the others, by splines of degree 5.
class History {
 public:
  static constexpr int kDegree = 5;

  /// `tolerance` is the error to aim for, as a share of each field's size. It rises to keep within `most` numbers.
  History(double tolerance, double most) : tolerance_(tolerance), most_(most) {}

  /// Keeps a copy of `fields`, [fields, nodes...], if the latest states do not foretell it, or if it `must`.
  void offer(double time, const at::Tensor& fields, const at::Tensor& sizes, bool must);
  /// Returns the states as [fields, nodes..., times], and keeps none.
  [[nodiscard]] at::Tensor take_states();
  [[nodiscard]] const std::vector<double>& times() const { return times_; }

 private:
  [[nodiscard]] double surprise(double time, const at::Tensor& fields, const at::Tensor& sizes) const;

  double tolerance_, most_;
  std::vector<double> times_;
  std::vector<at::Tensor> states_;
};

}  // namespace palmette::pde

// How large the noise of each measurement is, as a fit shows it.
#pragma once

#include "domains/pde/equations/solution.h"

namespace palmette::pde {

/// Noise that is even, or in proportion to the fitted values above some floor. A field's given noise keeps its form.
class Scatter {
 public:
  explicit Scatter(const FieldProblem& problem) : problem_(problem) {}

  /// The root mean square of each measurement's field.
  [[nodiscard]] at::Tensor sizes() const;
  /// Of each measurement: the noise that is given, or else the scatter of its field about the fit if that is larger.
  [[nodiscard]] at::Tensor deviations(const at::Tensor& misses) const { return deviations(misses, misses, floor_); }
  /// The deviations under each form of noise that the measurements do not rule out. `slopes` is the misses' Jacobian.
  [[nodiscard]] std::vector<at::Tensor> plausible_deviations(const at::Tensor& misses, const at::Tensor& slopes) const;
  /// Takes another form if it is clearly likelier, and returns whether it has.
  bool choose(const at::Tensor& misses, const at::Tensor& slopes);
  void make_even() { floor_ = kEven; }

 private:
  static constexpr double kEven = 1e6;

  struct Form {
    double floor;  ///< As a share of a field's largest fitted value.
    at::Tensor deviations;
    double deviance;
  };

  /// The `misses` tell the fitted values, and the `rest` is what the best fit with these deviations leaves of them.
  [[nodiscard]] at::Tensor deviations(const at::Tensor& misses, const at::Tensor& rest, double floor) const;
  /// From the likeliest on.
  [[nodiscard]] std::vector<Form> plausible_forms(const at::Tensor& misses, const at::Tensor& slopes) const;

  FieldProblem problem_;
  double floor_ = kEven;
};

}  // namespace palmette::pde

#pragma once

#include "domains/pde/lines/line_equations.h"

namespace palmette::pde {

/// One march through time, by Kutta's 3/8 rule with its embedded rule of third order (Hairer, Norsett and Wanner,
/// II.4).
class March {
 public:
  /// `tolerance` is the relative error that the steps may add up to.
  March(const FieldProblem& problem, const Evolution& evolution, const std::vector<int64_t>& cells, double tolerance);

  /// Tries one step, which adds to `times` unless it was too long. Returns false if the state blows up.
  [[nodiscard]] bool step();

  [[nodiscard]] bool has_arrived() const { return times.back() == breaks_.ends.back(); }
  [[nodiscard]] double steps_left() const { return (breaks_.ends.back() - times.back()) / step_; }
  /// The estimated cost of a step, in multiplications.
  [[nodiscard]] double work() const;
  /// The latest state's fields, as [fields, nodes...], and the largest size that each has had.
  [[nodiscard]] at::Tensor fields() const;
  [[nodiscard]] at::Tensor field_sizes() const;

  LineEquations equations;
  std::vector<double> times;
  double rough_share = 0;  ///< Of the time, in which the state had a jump.

 private:
  /// The first rates times these weights and the step, and perhaps plus the state.
  [[nodiscard]] at::Tensor combined(std::vector<double> weights, double h, bool from_state = true) const;

  const Breaks& breaks_;  // In time.
  double tolerance_, span_, longest_;
  double flows_;  // The axes along which anything flows.
  double step_, last_error_ = 1;
  at::Tensor state_;
  std::array<at::Tensor, 5> rates_;
  at::Tensor fields_;  // Their places in the state.
  std::vector<double> floors_, sizes_;
};

}  // namespace palmette::pde

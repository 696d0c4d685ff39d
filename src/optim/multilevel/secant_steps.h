// Quasi-Newton steps for the visits to a coarse level.
#pragma once

#include "optim/solvers/lbfgs.h"

namespace palmette::optim {

/// L-BFGS without a line search, on the coarse model plus damping |y - start|^2 / 2. The pairs outlast a visit, since
/// the models of two visits differ mostly by a linear term. The damping keeps a visit to where the model holds, and
/// follows what the visits gain on the level above. That takes values of the loss: over such long steps, no quadrature
/// of the slopes tells a fall from a rise.
class SecantSteps {
 public:
  /// `damping` is part of the solver's state, and 0 at first.
  SecantSteps(const at::Tensor& x, int64_t pairs, double& damping) : pairs_(x, pairs), damping_(damping) {}

  [[nodiscard]] std::map<std::string, at::Tensor> state() const { return pairs_.state(); }

  void begin_visit() { start_ = x_ = gradient_ = at::Tensor(); }
  /// Whether no step of this visit has been kept, so that the latest is the first or takes it back.
  [[nodiscard]] bool is_on_first_step() const { return x_.is_same(start_); }
  /// The step from x, where the method alone would take `plain`. It is at most a hundred times as long.
  [[nodiscard]] at::Tensor step(const at::Tensor& x, at::Tensor gradient, const at::Tensor& plain);
  /// Shortens a visit's step from x until it lowers the level above, and adjusts the damping. The last gradient that
  /// this takes is the one that the level needs next.
  [[nodiscard]] at::Tensor checked(const Problem& above, const at::Tensor& x, at::Tensor step);

 private:
  CurvaturePairs pairs_;
  double& damping_;
  at::Tensor start_;
  at::Tensor x_, gradient_;  // Where the latest step began.
};

}  // namespace palmette::optim

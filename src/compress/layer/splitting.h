#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ops/dense/cholesky.h"
#include "ops/dense/spectral.h"

namespace palmette::compress {

/// ADMM for min tr((B - Y) A (B - Y)^T) with B = D and D sparse, which `admm` and `alps` share:
///   B = Y + (rho (D - Y) - V) (A + rho I)^-1,   T = B + V / rho,   D = M T,   V = rho (1 - M) T.
/// D and V are the kept and dropped parts of T, so the state is T and the mask M, which the caller chooses from T.
class Splitting {
 public:
  /// Starts at T = Y. Notes on raised damping go to `notes`.
  Splitting(at::Tensor curvature, at::Tensor target, std::vector<std::string>& notes);

  /// Returns to T = Y with V = 0.
  void restart();

  /// Makes the steps share one eigendecomposition of A, which pays if rho changes often.
  void decompose() { spectral_.emplace(curvature_); }

  /// One step. Without that, A + rho I is factored again when rho has changed.
  void step(const at::Tensor& mask, double rho);

  [[nodiscard]] const at::Tensor& proposal() const { return proposal_; }        ///< T
  [[nodiscard]] at::Tensor unconstrained() const { return target_ + change_; }  ///< B

 private:
  void factor(double rho);

  at::Tensor curvature_;
  at::Tensor target_;
  at::Tensor proposal_;
  at::Tensor change_;  // B - Y
  std::vector<std::string>& notes_;
  std::optional<double> dual_scale_;  // V = dual_scale (1 - M) T; unset until the first step, which takes its own rho.
  double requested_rho_ = 0;
  double rho_ = 0;
  std::unique_ptr<ops::CholeskySolver> solver_;
  std::optional<ops::SpectralSolver> spectral_;
};

}  // namespace palmette::compress

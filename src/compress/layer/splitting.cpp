#include "compress/layer/splitting.h"

#include <ATen/ATen.h>

#include "compress/layer/damping.h"
#include "ops/sparse/masks.h"

namespace palmette::compress {

Splitting::Splitting(at::Tensor curvature, at::Tensor target, std::vector<std::string>& notes)
    : curvature_(std::move(curvature)),
      target_(std::move(target)),
      proposal_(target_.clone()),
      change_(at::zeros_like(target_)),
      notes_(notes) {}

void Splitting::restart() {
  proposal_.copy_(target_);
  change_.zero_();
  dual_scale_ = 0;
}

void Splitting::factor(double rho) {
  solver_.reset();
  requested_rho_ = rho_ = rho;
  if (!spectral_) solver_ = std::make_unique<ops::CholeskySolver>(factor_with_damping(curvature_, rho_, notes_));
}

void Splitting::step(const at::Tensor& mask, double rho) {
  if (rho != requested_rho_) factor(rho);
  const double dual = dual_scale_.value_or(rho_);
  ops::blend_into(change_,
                  {.mask = mask, .kept = rho_, .dropped = -dual, .x = proposal_, .y_scale = -rho_, .y = target_});
  spectral_ ? spectral_->solve(change_, rho_) : solver_->solve(change_);
  ops::blend_into(
      proposal_,
      {.mask = mask, .kept = 0, .dropped = dual / rho_, .x = proposal_, .y_scale = 1, .y = target_, .z = change_});
  dual_scale_ = rho_;
}

}  // namespace palmette::compress

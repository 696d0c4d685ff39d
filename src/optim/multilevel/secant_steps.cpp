#include "optim/multilevel/secant_steps.h"

#include <ATen/ATen.h>

namespace palmette::optim {

at::Tensor SecantSteps::step(const at::Tensor& x, at::Tensor gradient, const at::Tensor& plain) {
  constexpr double kMostStretch = 100;
  const double usual = length(plain);
  if (!(usual > 0)) return plain;
  if (damping_ == 0) damping_ = 0.1 * length(gradient) / usual;
  if (x_.defined()) {
    gradient = gradient.add(x - start_, damping_);
    const at::Tensor last = x - x_;
    const double before = dot_product(last, gradient_), after = dot_product(last, gradient);
    if (before < 0 && before + after > 0) return last * -std::min(0.9, after / (after - before));  // It has overshot.
    pairs_.add(last, gradient - gradient_);
  }
  x_ = x.clone();
  if (!start_.defined()) start_ = x_;
  gradient_ = gradient;
  if (pairs_.count.item<int64_t>() == 0) return plain;
  const at::Tensor step = pairs_.direction(gradient);
  return step.mul_(std::min(1.0, kMostStretch * usual / length(step)));
}

// The gain is 1 for a step to the least of a parabola, and 0 for one of twice that length.
at::Tensor SecantSteps::checked(const Problem& above, const at::Tensor& x, at::Tensor step) {
  constexpr int kMostTries = 3;
  constexpr double kLeastDamping = 1e-30, kMostDamping = 1e30;
  const Slope here = above.slope(x);
  for (int tried = 0; tried < kMostTries; ++tried) {
    const double slope = dot_product(here.gradient, step);
    const double gain = slope < 0 ? 2 * (above.slope(x + step).value - here.value) / slope : NAN;
    if (tried == 0 && damping_ > 0)
      damping_ = std::clamp(damping_ * (gain > 0.75 ? 0.5 : (gain > 0.25 ? 1 : 3)), kLeastDamping, kMostDamping);
    if (gain > 0) return step;
    if (!(slope < 0)) break;
    step = step * std::fmax(0.1, 1 / (2 - gain));
  }
  pairs_.count.zero_();  // They would lead the next visit the same way.
  return at::zeros_like(step);
}

}  // namespace palmette::optim

#include "optim/adamw.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <numbers>

#include "kernels/elementwise.h"
#include "ops/parallel.h"

namespace palmette::optim {
namespace {

void update_reference(const kernels::AdamWStep& s, const Parameter& p, const at::Tensor& gradient,
                      const at::Tensor& first, const at::Tensor& second) {
  const at::Tensor g = p.mask.defined() ? at::where(p.mask, gradient, 0) : gradient;
  first.lerp_(g, 1 - s.beta1);
  second.mul_(s.beta2).addcmul_(g, g, 1 - s.beta2);
  p.value.mul_(s.shrink).addcdiv_(first, second.sqrt().mul_(s.second_correction).add_(s.epsilon), -s.step_size);
}

void update(const kernels::AdamWStep& s, const Parameter& p, const at::Tensor& gradient, const at::Tensor& first,
            const at::Tensor& second) {
  if (!ops::is_cpu_float(p.value) || !p.value.is_contiguous()) {
    update_reference(s, p, gradient, first, second);
    return;
  }
  const at::Tensor g = gradient.contiguous();
  const at::Tensor mask = p.mask.defined() ? p.mask.contiguous() : p.mask;
  ops::parallel_spans(g.numel(), [&](int64_t begin, int64_t size) {
    kernels::adamw(s, g.const_data_ptr<float>() + begin, mask.defined() ? mask.const_data_ptr<bool>() + begin : nullptr,
                   first.data_ptr<float>() + begin, second.data_ptr<float>() + begin, p.value.data_ptr<float>() + begin,
                   size);
  });
  p.value.unsafeGetTensorImpl()->bump_version();  // Raw writes are invisible to autograd and to cached layouts.
}

}  // namespace

AdamW::AdamW(std::vector<Parameter> parameters, const AdamWOptions& options)
    : parameters_(std::move(parameters)), options_(options), steps_(at::zeros({}, at::kLong)) {
  for (const Parameter& p : parameters_) {
    TORCH_CHECK(!p.mask.defined() || p.mask.sizes() == p.value.sizes(), "adamw: the mask of '", p.name,
                "' has another shape");
    first_moments_.push_back(at::zeros_like(p.value));
    second_moments_.push_back(at::zeros_like(p.value));
  }
}

void AdamW::step(const std::vector<at::Tensor>& gradients, double rate) {
  TORCH_CHECK(gradients.size() == parameters_.size(), "adamw: ", gradients.size(), " gradients for ",
              parameters_.size(), " parameters");
  const c10::NoGradGuard no_grad;
  const auto t = steps_.add_(1).item<double>();
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Parameter& p = parameters_[i];
    TORCH_CHECK(gradients[i].sizes() == p.value.sizes(), "adamw: the gradient of '", p.name, "' has another shape");
    const double own_rate = rate * p.rate_scale;
    update({.beta1 = static_cast<float>(options_.beta1),
            .beta2 = static_cast<float>(options_.beta2),
            .step_size = static_cast<float>(own_rate / (1 - std::pow(options_.beta1, t))),
            .second_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(options_.beta2, t))),
            .epsilon = static_cast<float>(options_.epsilon),
            .shrink = static_cast<float>(1 - own_rate * options_.weight_decay)},
           p, gradients[i], first_moments_[i], second_moments_[i]);
  }
}

NamedState AdamW::state() const {
  NamedState state{{"step", steps_}};
  for (size_t i = 0; i < parameters_.size(); ++i) {
    state[parameters_[i].name + ".exp_avg"] = first_moments_[i];
    state[parameters_[i].name + ".exp_avg_sq"] = second_moments_[i];
  }
  return state;
}

double cosine_schedule(int64_t step, int64_t warmup, int64_t total) {
  if (step < warmup) return static_cast<double>(step + 1) / static_cast<double>(warmup + 1);
  return (1 + std::cos(std::numbers::pi * static_cast<double>(step - warmup) / static_cast<double>(total - warmup))) /
         2;
}

}  // namespace palmette::optim

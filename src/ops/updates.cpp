#include "ops/updates.h"

#include <ATen/ATen.h>

#include "ops/device_kernels.h"
#include "ops/parallel.h"

namespace palmette::ops {

bool fused_adamw(const AdamWStep& step, const at::Tensor& gradient, const at::Tensor& first, const at::Tensor& second,
                 const at::Tensor& target) {
  if (target.scalar_type() != at::kFloat || !target.is_contiguous() || target.numel() == 0) return false;
  if (!target.is_cpu() && !has_kernel(DeviceKernel::kAdamW, target.device())) return false;
  const at::Tensor g = gradient.contiguous();
  if (target.is_cpu()) {
    parallel_spans(g.numel(), [&](int64_t begin, int64_t size) {
      kernels::adamw(step, g.const_data_ptr<float>() + begin, first.data_ptr<float>() + begin,
                     second.data_ptr<float>() + begin, target.data_ptr<float>() + begin, size);
    });
  } else {
    launch(target.device(), &gpu::Kernels::adamw,
           gpu::AdamW{step, buffer_of(g), buffer_of(first), buffer_of(second), buffer_of(target), g.numel()});
  }
  target.unsafeGetTensorImpl()->bump_version();  // Raw writes are invisible to autograd and to cached layouts.
  return true;
}

bool fused_heavy_ball(double beta, double gain, const at::Tensor& gradient, const at::Tensor& momentum,
                      const at::Tensor& weight) {
  if (!is_cpu_float(weight) || !weight.is_contiguous()) return false;
  const at::Tensor g = gradient.contiguous();
  parallel_spans(g.numel(), [&](int64_t begin, int64_t size) {
    kernels::heavy_ball(static_cast<float>(beta), static_cast<float>(gain), g.const_data_ptr<float>() + begin,
                        momentum.data_ptr<float>() + begin, weight.data_ptr<float>() + begin, size);
  });
  weight.unsafeGetTensorImpl()->bump_version();
  return true;
}

at::Tensor alignment(const at::Tensor& g, const at::Tensor& first, const at::Tensor& second, double epsilon) {
  if (!is_cpu_float(g) || !g.is_contiguous()) {
    const at::Tensor u = second.defined() ? first / (second.sqrt() + epsilon) : first;
    return at::stack({(g * u).sum(at::kDouble), g.square().sum(at::kDouble), u.square().sum(at::kDouble)});
  }
  constexpr int64_t kSpan = 1 << 15;  // Fixed, so that the sum does not depend on the threads.
  const at::Tensor sums = at::empty({divide_up(g.numel(), kSpan), 3}, at::kDouble);
  parallel_tasks(sums.size(0), [&](int64_t i) {
    const auto at = [&](const at::Tensor& x) { return x.defined() ? x.const_data_ptr<float>() + i * kSpan : nullptr; };
    std::ranges::copy(kernels::alignment(at(g), at(first), at(second), static_cast<float>(epsilon),
                                         std::min(kSpan, g.numel() - i * kSpan)),
                      sums.data_ptr<double>() + 3 * i);
  });
  return sums.sum(0);
}

}  // namespace palmette::ops

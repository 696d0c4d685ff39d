#include "ops/packed/rounding.h"

#include <ATen/ATen.h>

#include <cfloat>

#include "backend/cpu/coded.h"
#include "backend/cpu/rounding.h"
#include "ops/dense/matmul.h"
#include "ops/device.h"
#include "ops/device_kernels.h"
#include "ops/parallel.h"

namespace palmette::ops {

at::Tensor nearest_codes(const at::Tensor& values, const at::Tensor& levels) {
  constexpr int64_t kLongestTable = 16;
  if (levels.numel() > kLongestTable) return (values - levels[0]).round_().clamp_(0, levels.numel() - 1).to(at::kLong);
  return at::bucketize(values.contiguous(), (levels.slice(0, 1) + levels.slice(0, 0, -1)) / 2);
}

at::Tensor nearest_levels(const at::Tensor& values, const at::Tensor& levels) {
  return levels.take(nearest_codes(values, levels));
}

RoundedGroup round_group_reference(const GroupRounding& g) {
  const at::Tensor inverses = g.scales.reciprocal().masked_fill_(g.scales.abs() < FLT_MIN, 0);
  const at::Tensor wanted = g.weights.unsqueeze(1).repeat({1, g.scales.size(0), 1}), levels = at::empty_like(wanted);
  const at::Tensor losses = at::zeros_like(g.scales);
  for (int64_t j = 0; j < wanted.size(0); ++j) {
    const at::Tensor free = (wanted[j] - g.offsets).mul_(inverses);
    levels[j].copy_(nearest_levels(g.kept.defined() ? free.mul_(g.kept[j]) : free, g.levels));
    const at::Tensor error = wanted[j] - at::addcmul(g.offsets, levels[j], g.scales);
    losses.addcmul_(error * g.costs[j], error);
    wanted.slice(0, j + 1).addcmul_(g.feedback.slice(0, j + 1).select(1, j).view({-1, 1, 1}), error, -1);
  }
  const at::Tensor trial = losses.argmin(0, true);
  return {levels.gather(1, trial.expand({wanted.size(0), 1, -1})).squeeze(1), trial};
}

RoundedGroup round_group(const GroupRounding& g) {
  static_assert(kernels::kLongestRoundedGroup == gpu::GroupRounding::kLongest);
  const bool on_device = has_kernel(DeviceKernel::kRounding, g.weights.device());
  if ((!on_device && !is_cpu_float(g.weights)) || g.weights.size(0) > kernels::kLongestRoundedGroup)
    return round_group_reference(g);
  constexpr int64_t kOutputs = 16;
  const auto floats = [](const at::Tensor& x) {
    TORCH_CHECK(!x.defined() || x.is_contiguous(), "round_group: bad layout");
    return x.defined() ? x.data_ptr<float>() : nullptr;
  };
  const int64_t outputs = g.weights.size(1);
  const at::Tensor levels = at::empty_like(g.weights), trial = g.weights.new_empty({1, outputs});
  if (on_device) {
    launch(g.weights.device(), &gpu::Kernels::round_group,
           gpu::GroupRounding{buffer_of(g.levels), buffer_of(g.feedback), buffer_of(g.costs), buffer_of(g.weights),
                              buffer_of(g.kept), buffer_of(g.scales), buffer_of(g.offsets), buffer_of(levels),
                              buffer_of(trial), g.weights.size(0), outputs, g.scales.size(0), g.levels.numel()});
    return {levels, trial.to(at::kLong)};
  }
  const kernels::RoundedGroup group{
      g.weights.size(0),  outputs,         g.scales.size(0),  floats(g.levels), g.levels.numel(),
      floats(g.feedback), floats(g.costs), floats(g.weights), floats(g.kept),   floats(g.scales),
      floats(g.offsets),  floats(levels),  floats(trial)};
  parallel_tasks(divide_up(outputs, kOutputs),
                 [&](int64_t i) { kernels::round_group(group, i * kOutputs, std::min(outputs, (i + 1) * kOutputs)); });
  return {levels, trial.to(at::kLong)};
}

at::Tensor packed_bits(const at::Tensor& numbers, int low, int width, int64_t run) {
  const at::Tensor bits =
      numbers.bitwise_right_shift(low).bitwise_and_((1 << width) - 1).unflatten(1, {-1, 8 / width, run});
  const at::Tensor bytes = bits.select(2, 0).clone();
  for (int i = 1; i < 8 / width; ++i) bytes.add_(bits.select(2, i), 1 << (i * width));
  return bytes.flatten(1);
}

at::Tensor hadamard(const at::Tensor& rows) {
  static const at::Tensor kMatrix = [] {
    const c10::InferenceMode plain(false);
    at::Tensor h = at::full({1, 1}, 0.125, at::kFloat);
    while (h.size(0) < kernels::kCodedGroup) h = at::cat({at::cat({h, h}, 1), at::cat({h, -h}, 1)});
    return h;
  }();
  return ops::matmul(rows.reshape({-1, kernels::kCodedGroup}), resident(kMatrix, rows.device())).view(rows.sizes());
}

}  // namespace palmette::ops

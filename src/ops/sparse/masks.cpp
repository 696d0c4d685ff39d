#include "ops/sparse/masks.h"

#include <ATen/ATen.h>

#include "backend/cpu/elementwise.h"
#include "backend/cpu/select.h"
#include "ops/device_kernels.h"
#include "ops/parallel.h"

namespace palmette::ops {

namespace {

at::Tensor select_on_device(const at::Tensor& x, int64_t group, int64_t keep) {
  using gpu::Selection;
  const at::Tensor values = x.contiguous();
  const int64_t groups = x.numel() / group,
                counters = int64_t{Selection::kPasses} * Selection::kBins + divide_up(group, Selection::kSlice);
  const at::Tensor counts =
      group > Selection::kLongestRanked ? x.new_zeros({groups, counters}, at::kInt) : at::Tensor();
  at::Tensor mask = x.new_empty(x.sizes(), at::kBool);
  launch(x.device(), &gpu::Kernels::select,
         Selection{buffer_of(values), buffer_of(mask), buffer_of(counts), groups, group, keep});
  return mask;
}

}  // namespace

at::Tensor largest_magnitudes_reference(const at::Tensor& x, int64_t group, int64_t keep) {
  const at::Tensor order = x.abs().reshape({-1, group}).argsort(/*stable=*/true, 1, /*descending=*/true);
  return at::zeros(order.sizes(), x.options().dtype(at::kBool))
      .scatter_(1, order.narrow(1, 0, keep), 1)
      .view(x.sizes());
}

at::Tensor largest_magnitudes(const at::Tensor& x, int64_t group, int64_t keep) {
  TORCH_CHECK(group > 0 && x.numel() % group == 0 && keep >= 0 && keep <= group, "cannot keep ", keep, " of every ",
              group, " in ", x.sizes());
  if (x.scalar_type() == at::kFloat && x.numel() > 0 && group <= INT32_MAX &&
      has_kernel(DeviceKernel::kSelection, x.device()))
    return select_on_device(x, group, keep);
  if (!is_cpu_float(x)) return largest_magnitudes_reference(x, group, keep);
  const at::Tensor values = x.contiguous();
  at::Tensor mask = at::empty(x.sizes(), at::kBool);
  const int64_t span = divide_up(16384, group) * group;
  parallel_tasks(divide_up(x.numel(), span), [&](int64_t i) {
    kernels::mark_largest(values.const_data_ptr<float>() + i * span, std::min(span, x.numel() - i * span), group, keep,
                          mask.data_ptr<bool>() + i * span);
  });
  return mask;
}

at::Tensor blend_reference(const MaskedBlend& b) {
  const at::Tensor sum = at::where(b.mask, b.x * b.kept, b.x * b.dropped).add_(b.y, b.y_scale);
  return b.z.defined() ? sum.add_(b.z) : sum;
}

void blend_into(const at::Tensor& out, const MaskedBlend& b) {
  if (!is_cpu_float(out)) {
    out.copy_(blend_reference(b));
    return;
  }
  for (const at::Tensor& operand : {out, b.mask, b.x, b.y, b.z}) {
    TORCH_CHECK(!operand.defined() || (operand.is_contiguous() && operand.numel() == out.numel()), "blend: bad layout");
  }
  parallel_spans(out.numel(), [&](int64_t begin, int64_t size) {
    const auto at = [begin](const at::Tensor& x) { return x.defined() ? x.data_ptr<float>() + begin : nullptr; };
    kernels::masked_blend(b.mask.const_data_ptr<bool>() + begin, static_cast<float>(b.kept),
                          static_cast<float>(b.dropped), at(b.x), static_cast<float>(b.y_scale), at(b.y), at(b.z),
                          at(out), size);
  });
}

void compensate_reference(const Compensation& sweep, const at::Tensor& weight, const at::Tensor& mask) {
  for (int64_t j = 0; j < weight.size(1); ++j) {
    if (sweep.group > 0 && j % sweep.group == 0) {
      const at::Tensor scores = weight.narrow(1, j, sweep.group) * sweep.scale.narrow(0, j, sweep.group);
      mask.narrow(1, j, sweep.group).copy_(largest_magnitudes_reference(scores, sweep.group, sweep.keep));
    }
    const at::Tensor error = weight.select(1, j).masked_fill(mask.select(1, j), 0) / sweep.upper[j][j];
    weight.sub_(at::outer(error, sweep.upper[j]));
  }
  weight.masked_fill_(mask.logical_not(), 0);
}

void compensate(const Compensation& sweep, const at::Tensor& weight, const at::Tensor& mask) {
  const bool on_device = weight.scalar_type() == at::kFloat && weight.size(1) <= gpu::Compensation::kWidest &&
                         has_kernel(DeviceKernel::kCompensation, weight.device());
  if (!on_device && !is_cpu_float(weight)) return compensate_reference(sweep, weight, mask);
  TORCH_CHECK(weight.is_contiguous() && mask.is_contiguous(), "compensate: bad layout");
  const at::Tensor upper = sweep.upper.contiguous();
  const at::Tensor scale = sweep.scale.contiguous();
  const int64_t size = weight.size(1);
  if (on_device) {
    return launch(weight.device(), &gpu::Kernels::compensate,
                  gpu::Compensation{buffer_of(upper), buffer_of(scale), buffer_of(weight), buffer_of(mask),
                                    weight.size(0), size, sweep.group, sweep.keep});
  }
  parallel_tasks(weight.size(0), [&](int64_t row) {
    kernels::compensate_row(upper.const_data_ptr<float>(), scale.const_data_ptr<float>(), size, sweep.group, sweep.keep,
                            weight.data_ptr<float>() + row * size, mask.data_ptr<bool>() + row * size);
  });
}

bool is_pruned(const at::Tensor& weight, int percent) {
  const auto kept = weight.count_nonzero().item<int64_t>();
  return kept > 0 && 100 * kept <= (100 - percent) * weight.numel();
}

at::Tensor keep_masked(const at::Tensor& x, const at::Tensor& mask, const at::Tensor& out) {
  at::Tensor result = out.defined() ? out : at::empty_like(x);
  if (!is_cpu_float(x) || !x.is_contiguous() || !mask.is_contiguous() || !result.is_contiguous())
    return result.copy_(at::where(mask, x, 0));
  parallel_spans(x.numel(), [&](int64_t begin, int64_t size) {
    kernels::keep_masked(mask.const_data_ptr<bool>() + begin, x.const_data_ptr<float>() + begin,
                         result.data_ptr<float>() + begin, size);
  });
  return result;
}

}  // namespace palmette::ops

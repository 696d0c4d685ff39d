#include "ops/nn/grouped_linear.h"

#include <ATen/ATen.h>

#include "ops/device_kernels.h"

namespace palmette::ops {

bool has_grouped_linear(const at::Tensor& x, at::IntArrayRef shape) {
  return x.scalar_type() == at::kBFloat16 && shape[0] % kGroupedAlignment == 0 && shape[1] % kGroupedAlignment == 0 &&
         has_kernel(DeviceKernel::kGroupedLinear, x.device());
}

at::Tensor grouped_linear(const at::Tensor& x, const at::Tensor& weights, const at::Tensor& ends) {
  return at::_grouped_mm(x, weights.mT(), ends);
}

at::Tensor grouped_linear_reference(const at::Tensor& x, const at::Tensor& weights, const at::Tensor& ends) {
  std::vector<at::Tensor> parts = x.tensor_split(ends.slice(0, 0, -1).to(at::kCPU, at::kLong));
  std::ranges::transform(parts, weights.unbind(), parts.begin(),
                         [](const at::Tensor& rows, const at::Tensor& weight) { return at::linear(rows, weight); });
  return at::cat(parts);
}

}  // namespace palmette::ops

// Linear layers that each take their own run of the rows, as the experts of a mixture do.
#pragma once

#include <ATen/core/Tensor.h>

namespace palmette::ops {

/// Torch's grouped product, which wastes no work, needs bfloat16 and weights whose sides are multiples of this.
inline constexpr int64_t kGroupedAlignment = 8;

/// Whether a device multiplies all the groups at once.
bool has_grouped_linear(c10::Device device);

/// Multiplies the rows of x from ends[i - 1] to ends[i] by the transpose of weights[i], in the type of x. `ends` is
/// int32. It is differentiable, and does not wait for the device.
at::Tensor grouped_linear(const at::Tensor& x, std::vector<at::Tensor> weights, const at::Tensor& ends);
at::Tensor grouped_linear_reference(const at::Tensor& x, std::vector<at::Tensor> weights, const at::Tensor& ends);

}  // namespace palmette::ops

// Linear layers that each take their own run of the rows, as the experts of a mixture do.
#pragma once

#include <ATen/core/Tensor.h>

namespace palmette::ops {

/// Whether the device multiplies all the groups in one launch, for inputs like x and layers of so many outputs.
bool has_grouped_linear(const at::Tensor& x, int64_t outputs);

/// Multiplies the rows of x from ends[i - 1] to ends[i] by the transpose of weights[i]. `weights` is [groups, out, in],
/// and `ends` int32. It is differentiable. From the Hopper generation on, a GPU does it without a wait.
at::Tensor grouped_linear(const at::Tensor& x, const at::Tensor& weights, const at::Tensor& ends);
at::Tensor grouped_linear_reference(const at::Tensor& x, const at::Tensor& weights, const at::Tensor& ends);

}  // namespace palmette::ops

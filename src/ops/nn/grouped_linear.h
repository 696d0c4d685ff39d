// Linear layers that each take their own run of the rows, as the experts of a mixture do.
#pragma once

#include <ATen/core/Tensor.h>

namespace palmette::ops {

/// Both sides of a weight must be multiples of this.
inline constexpr int64_t kGroupedAlignment = 8;

/// Whether the device of x multiplies all the groups in one launch, in its type and for weights of this shape.
bool has_grouped_linear(const at::Tensor& x, at::IntArrayRef shape);

/// Multiplies the rows of x from ends[i - 1] to ends[i] by the transpose of weights[i]. `weights` is [groups, out, in],
/// and `ends` int32. It is differentiable. From the Hopper generation on, a GPU does it without a wait.
at::Tensor grouped_linear(const at::Tensor& x, const at::Tensor& weights, const at::Tensor& ends);
at::Tensor grouped_linear_reference(const at::Tensor& x, const at::Tensor& weights, const at::Tensor& ends);

}  // namespace palmette::ops

// The operations of a transformer. Each takes its ATen twin off the CPU, and is differentiable once unless noted.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace palmette::ops {

/// x weight^T + bias for x [rows, in], multiplied in `type` and returned in that of x. `bias` may be undefined. The
/// twin is at::linear.
at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                  at::ScalarType type = at::kFloat);

/// bfloat16 on a CPU that multiplies it natively, otherwise float32.
at::ScalarType fastest_product_type(at::Device device);

enum class Activation : uint8_t { kRelu, kGelu, kGeluTanh, kSilu };

/// May overwrite `x` when it needs no gradient.
at::Tensor activate(const at::Tensor& x, Activation activation);
at::Tensor activate_reference(const at::Tensor& x, Activation activation);

/// Over the last dimension. The twin is at::rms_norm, which also serves for gradients.
at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon);

/// x cosine + (x with the halves of its last dimension exchanged) sine, for x [batch, positions, heads, width] and
/// contiguous factors [positions, 1, width]. The twin serves for gradients.
at::Tensor rotate(const at::Tensor& x, const at::Tensor& cosine, const at::Tensor& sine);
at::Tensor rotate_reference(const at::Tensor& x, const at::Tensor& cosine, const at::Tensor& sine);

/// log sum exp of each row; overwrites `x` and is not differentiable. The twin is at::logsumexp.
at::Tensor log_sum_exp(const at::Tensor& x);

}  // namespace palmette::ops

// The operations of a transformer. Each takes its ATen twin off the CPU, and is differentiable once unless noted.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace palmette::ops {

/// x weight^T + bias for x [rows, in]; `bias` may be undefined. The twin is at::linear.
at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias);

enum class Activation : uint8_t { kRelu, kGelu, kGeluTanh, kSilu };

/// May overwrite `x` when it needs no gradient.
at::Tensor activate(const at::Tensor& x, Activation activation);
at::Tensor activate_reference(const at::Tensor& x, Activation activation);

/// Causal attention. q is [batch, queries, heads, width]; k and v are [batch, keys, key heads, width], and the queries
/// are the last positions of the keys. A query sees `window` keys, its own included. The result is shaped like q.
at::Tensor attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, double scale, int64_t window);
at::Tensor attention_reference(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, double scale,
                               int64_t window);

/// log sum exp of each row; overwrites `x` and is not differentiable. The twin is at::logsumexp.
at::Tensor log_sum_exp(const at::Tensor& x);

}  // namespace palmette::ops

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace palmette::ops {

/// Causal attention. q is [batch, queries, heads, width]; k and v are [batch, keys, key heads, width], and the queries
/// are the last positions of the keys. A query sees `window` keys, its own included. The result is shaped like q.
/// On the CPU it is differentiable once, and its twin twice.
at::Tensor attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, double scale, int64_t window);
at::Tensor attention_reference(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, double scale,
                               int64_t window);

}  // namespace palmette::ops

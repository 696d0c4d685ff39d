#pragma once

#include <ATen/core/Tensor.h>

namespace palmette::ops {

inline constexpr int64_t kNoTarget = -1;

/// The summed cross-entropy of the logits x head^T, for x [rows, width] and int64 targets [rows], multiplied in `type`.
/// Only a few hundred rows of logits exist at a time: their gradients are formed at once, so it is differentiable once.
at::Tensor cross_entropy(const at::Tensor& x, const at::Tensor& head, const at::Tensor& targets,
                         at::ScalarType type = at::kFloat);
at::Tensor cross_entropy_reference(const at::Tensor& x, const at::Tensor& head, const at::Tensor& targets);

}  // namespace palmette::ops

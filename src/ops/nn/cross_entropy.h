#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace palmette::ops {

inline constexpr int64_t kNoTarget = -1;

/// A head that has only some of the classes. The gradient of x is then that through these alone.
struct ClassShare {
  int64_t first = 0;
  int64_t most = 0;                                     ///< Classes in the largest share.
  std::function<at::Tensor(const at::Tensor&)> gather;  ///< Stacks a tensor from every share; empty for a whole head.
};

/// A teacher for distillation. The softmax of its logits, x head^T, makes up this share of each target.
struct Teacher {
  at::Tensor x, head;
  double share = 0;
};

/// The summed cross-entropy of the logits x head^T, for x [rows, width] and int64 targets [rows], multiplied in `type`.
/// Only a few hundred rows of logits exist at a time: their gradients are formed at once, so it is differentiable once.
/// A `cap` bounds the logits, and the teacher's, as soft_capped does.
at::Tensor cross_entropy(const at::Tensor& x, const at::Tensor& head, const at::Tensor& targets,
                         at::ScalarType type = at::kFloat, const ClassShare& share = {}, const Teacher& teacher = {},
                         double cap = 0);
/// The cross-entropy of each row. The backward pass forms the logits again, since only then does it know the rows'
/// weights.
at::Tensor token_losses(const at::Tensor& x, const at::Tensor& head, const at::Tensor& targets,
                        at::ScalarType type = at::kFloat, const ClassShare& share = {}, double cap = 0);
at::Tensor cross_entropy_reference(const at::Tensor& x, const at::Tensor& head, const at::Tensor& targets);

}  // namespace palmette::ops

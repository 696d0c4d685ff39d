#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

namespace palmette {

/// Guards a public function against its caller's modes: no gradients are recorded, and new tensors are not inference
/// tensors, which have no version counter and cannot be trained or written from other threads.
class PlainTensors {
  c10::InferenceMode inference_{false};  // This turns gradients on, so it comes first.
  c10::NoGradGuard no_grad_;
};

}  // namespace palmette

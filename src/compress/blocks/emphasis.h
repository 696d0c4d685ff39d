// What the gradients of a language model tell its rounding, beyond the Gram matrix of a layer's inputs.
#pragma once

#include "compress/blocks/sensitivity.h"
#include "compress/rounding/head_feedback.h"
#include "palmette/core/parameter.h"

namespace palmette::compress {

/// Its tensors may be undefined.
struct Emphasis {
  /// Attention rests on the first tokens of a window, so their keys and values count for thousands of others.
  static constexpr int64_t kFirstTokens = 4;

  /// Takes a matrix that has seen `windows` of equal length. Its rounding will then keep the first tokens nearly
  /// exact, so this lowers their influence to that of any other.
  static Emphasis of(Sensitivity& matrix, int64_t windows);

  /// Reads what `save` has put among some tensors.
  static Emphasis saved(const NamedState& tensors, const std::string& name, at::Device device);
  void save(NamedState& tensors, const std::string& name) const;

  at::Tensor first_tokens;  ///< [kFirstTokens]: for how many further tokens each counts.
  HeadFeedback heads;
  double share = 1;  ///< Of the loss, that the heads' feedback leaves. It is not saved.
};

}  // namespace palmette::compress

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

namespace palmette::language {

/// What makes tokens less likely once they have come up.
struct Penalties {
  /// As in transformers: it divides the positive logits of the prompt's and the answer's tokens, and multiplies the
  /// others.
  double repetition = 1;
  /// As in OpenAI's service: they are subtracted for a token of the answer, once and for each time.
  double presence = 0, frequency = 0;

  /// Changes one row of logits. The first `prompt` of the tokens so far are those of the prompt.
  void apply(const at::Tensor& logits, std::span<const int64_t> tokens, size_t prompt) const;
};

/// How the next token is drawn. The fields are applied in this order, as in transformers.
struct Sampling {
  double temperature = 1;     ///< 0 takes the likeliest token.
  int64_t top_k = INT64_MAX;  ///< Keeps so many of the likeliest.
  double top_p = 1;           ///< Keeps the fewest of them that hold this share of their probability.

  bool operator==(const Sampling&) const = default;
};

/// One token for each row of logits, by inverting its distribution at `uniforms` (float64, in [0, 1)). The logits are
/// overwritten. The result is on the CPU, and is all that a GPU sends back.
at::Tensor sample_tokens(const at::Tensor& logits, const Sampling& sampling, const at::Tensor& uniforms);

}  // namespace palmette::language

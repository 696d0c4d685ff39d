#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "models/language_model.h"

namespace palmette::models {

/// Runs a batch of sequences a few tokens at a time, with a key-value cache.
class Decoder {
 public:
  /// Weights stay in memory up to `resident_bytes`; the rest are read from the files at every step.
  Decoder(const LanguageModel& model, int64_t resident_bytes);

  /// What it takes to keep every weight in memory.
  static int64_t weight_bytes(const DecoderConfig& config);

  /// The size of one sequence's cache.
  static int64_t cache_bytes(const DecoderConfig& config, int64_t capacity);

  /// Starts `batch` empty sequences of up to `capacity` tokens.
  void reset(int64_t batch, int64_t capacity);

  /// Appends ids [batch, count] and returns the logits [batch, vocabulary] of the token that follows.
  at::Tensor step(const at::Tensor& ids);

 private:
  const LanguageModel& model_;
  std::vector<Block> blocks_;  // The first ones, as many as fit.
  std::vector<Linear> head_slices_;
  std::vector<KeyValueCache> caches_;
};

/// One token from each row's softmax, by inverting its distribution at `uniforms` in [0, 1). The result is on the CPU.
at::Tensor sample_tokens(const at::Tensor& logits, const at::Tensor& uniforms);

}  // namespace palmette::models

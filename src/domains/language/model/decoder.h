#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "domains/language/model/language_model.h"
#include "domains/language/model/token_pass.h"
#include "ops/replayed.h"

namespace palmette::language {

/// Runs sequences a few tokens at a time, with a key-value cache.
class Decoder {
 public:
  /// Weights stay in memory up to `resident_bytes`; the rest are read from the files at every step.
  Decoder(const LanguageModel& model, int64_t resident_bytes, const EventSink& sink = {});

  [[nodiscard]] const LanguageModel& model() const { return model_; }

  /// What it takes to keep every weight in memory.
  static int64_t weight_bytes(const LanguageModel& model);

  /// What its device has left for caches and activations.
  [[nodiscard]] int64_t free_bytes() const;

  /// The size of one sequence's cache.
  static int64_t cache_bytes(const DecoderConfig& config, int64_t capacity);

  /// `batch` empty sequences of up to `capacity` tokens.
  [[nodiscard]] Sequences start(int64_t batch, int64_t capacity) const;

  /// Appends ids [batch, count], whose rows belong to the groups in order, and returns the logits [batch, vocabulary]
  /// of the tokens that follow. The next step may overwrite them.
  at::Tensor step(const at::Tensor& ids, const std::vector<Sequences*>& groups) const;

 private:
  /// One token for each sequence, as a graph. Only its ids and positions go to the device.
  [[nodiscard]] at::Tensor replayed_step(const at::Tensor& ids, const std::vector<Sequences*>& groups) const;
  [[nodiscard]] at::Tensor logits_of(const at::Tensor& embedded, std::span<const TokenPositions> placements) const;

  const LanguageModel& model_;
  std::vector<Block> blocks_;            // The first ones, as many as fit.
  std::vector<TokenPass> token_passes_;  // For each block, if it is one of those and has one.
  int64_t upload_bytes_ = 0;             // Kept free for the other weights.
  LanguageModel::Ending ending_;
  std::optional<nn::Linear> head_;
  std::optional<LanguageModel::Tables> tables_;  // On a GPU that holds the whole model.
  mutable ops::Replayed graph_;
  mutable std::vector<at::Tensor> graph_caches_;  // A tensor of each group's cache, by which the graph's are known.
};

}  // namespace palmette::language

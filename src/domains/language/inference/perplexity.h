// Scoring token sequences with a model on disk.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "domains/language/model/language_model.h"
#include "domains/language/tokenizer/bpe.h"
#include "palmette/core/events.h"

namespace palmette::language {

/// A sequence of tokens, of which those from `first_scored` on are scored.
struct Continuation {
  TokenIds ids;
  int64_t first_scored = 1;  ///< At least 1, and before the end.
  std::vector<bool> scored;  ///< If it is not empty, only those that it marks are.
};

/// The summed loss of each one's scored tokens. Memory holds one block and a bounded group of sequences, and never a
/// whole row of logits.
std::vector<double> losses(const LanguageModel& model, const std::vector<Continuation>& sequences,
                           const EventSink& sink, const std::string& activity);

/// exp of the mean loss over each window's T - 1 predictions, for windows [count, T].
double perplexity(const LanguageModel& model, const at::Tensor& windows, const EventSink& sink,
                  const std::string& activity);

}  // namespace palmette::language

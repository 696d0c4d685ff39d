// Running models on disk over token sequences, as far as their output layers.
#pragma once

#include "domains/language/model/language_model.h"
#include "domains/language/tokenizer/bpe.h"
#include "palmette/core/events.h"

namespace palmette::language {

/// A sequence of tokens, of which those from `first_scored` on are scored.
struct Continuation {
  [[nodiscard]] int64_t positions() const { return std::ssize(ids) - first_scored; }

  TokenIds ids;
  int64_t first_scored = 1;  ///< At least 1, and before the end.
  std::vector<bool> scored;  ///< If it is not empty, only those that it marks are.
};

/// Each of the windows [count, T], with all its predictions scored.
std::vector<Continuation> continuations_of(const at::Tensor& windows);

/// Some sequences' positions from `first_scored` on, one sequence after the other.
struct ScoredGroup {
  std::vector<size_t> members;     ///< Indices of the sequences.
  std::vector<at::Tensor> states;  ///< For each model, what its output layer reads.
  at::Tensor targets;              ///< The next tokens. Those that are not scored, such as an image's, are negative.
  std::function<void(double)> advance;  ///< Takes the weights of an output layer that have met all the states.
};

/// Visits every sequence once. Memory holds one block and a bounded group of sequences.
void for_each_group(const std::vector<const LanguageModel*>& models, const std::vector<Continuation>& sequences,
                    const EventSink& sink, const std::string& activity,
                    const std::function<void(const ScoredGroup&)>& visit);

/// How many rows to give a layer at once.
int64_t batch_tokens(const LanguageModel& model);

}  // namespace palmette::language

#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "io/bpe.h"
#include "models/language_model.h"
#include "palmette/core/events.h"

namespace palmette::tasks {

struct Continuation {
  io::TokenIds ids;
  int64_t first_scored = 1;  ///< At least 1, and before the end.
};

/// The summed loss of each one's scored tokens. Memory holds one block and a bounded group of sequences, and never a
/// whole row of logits.
std::vector<double> losses(const models::LanguageModel& model, const std::vector<Continuation>& sequences,
                           const EventSink& sink, const std::string& activity);

/// exp of the mean loss over each window's T - 1 predictions, for windows [count, T].
double perplexity(const models::LanguageModel& model, const at::Tensor& windows, const EventSink& sink,
                  const std::string& activity);

}  // namespace palmette::tasks

// Scoring token sequences with a model on disk.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>
#include "domains/language/inference/scoring.h"

namespace palmette::language {

/// The summed loss of each one's scored tokens. Memory never holds a whole row of logits.
std::vector<double> losses(const LanguageModel& model, const std::vector<Continuation>& sequences,
                           const EventSink& sink, const std::string& activity);

/// exp of the mean loss over each window's T - 1 predictions, for windows [count, T].
double perplexity(const LanguageModel& model, const at::Tensor& windows, const EventSink& sink,
                  const std::string& activity);

}  // namespace palmette::language

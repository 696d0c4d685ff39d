#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "models/language_model.h"
#include "palmette/core/events.h"

namespace palmette::tasks {

/// exp of the mean loss over each window's T - 1 predictions, for windows [count, T]. Memory holds one block and a
/// bounded group of windows, and never a whole row of logits.
double perplexity(const models::LanguageModel& model, const at::Tensor& windows, const EventSink& sink,
                  const std::string& activity);

}  // namespace palmette::tasks

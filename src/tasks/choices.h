#pragma once

#include <vector>

#include "io/questions.h"
#include "io/tokenizer.h"
#include "tasks/perplexity.h"

namespace palmette::tasks {

/// Each choice after its question and a space, tokenised as lm-evaluation-harness does.
std::vector<Continuation> choice_continuations(const std::vector<io::Question>& questions,
                                               const io::Tokenizer& tokenizer, const models::DecoderConfig& config);

struct Accuracy {
  double plain = 0;       ///< Of the likeliest choice.
  double normalized = 0;  ///< Of the likeliest for its length in characters.
};

/// `losses` are those of choice_continuations.
Accuracy accuracy_of(const std::vector<io::Question>& questions, const std::vector<double>& losses);

}  // namespace palmette::tasks

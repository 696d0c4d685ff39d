// How far a model's predictions are from those of another, such as the one that it was compressed from.
#pragma once

#include "domains/language/inference/scoring.h"

namespace palmette::language {

/// Means over the scored tokens.
struct Divergence {
  double kl = 0;              ///< sum p (log p - log q) over the next token, with p the reference's distribution.
  double same_top_token = 0;  ///< The share for which both have the same likeliest token.
  double loss = 0, reference_loss = 0;
  int64_t tokens = 0;
};

/// Refuses two models whose ids stand for different tokens.
void require_same_tokens(io::ModelSource& source, io::ModelSource& reference);

/// The divergence on each text. Both models are on one device. Memory never holds a whole row of logits.
std::vector<Divergence> divergences(const LanguageModel& model, const LanguageModel& reference,
                                    const std::vector<std::vector<Continuation>>& texts, const EventSink& sink,
                                    const std::string& activity);

}  // namespace palmette::language

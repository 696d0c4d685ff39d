// How a compressed model compares with the dense one.
#pragma once

#include "domains/language/inference/divergence.h"
#include "domains/language/rounding/rounded_store.h"
#include "domains/language/rounding/text_mix.h"

namespace palmette::language {

/// Windows that were not fitted.
struct JudgedText {
  std::string kind;
  std::vector<Continuation> sequences;
  bool decides;  ///< It counts towards the divergence that sums the model up.
};

/// The divergence on each text, and then over all those that decide.
std::vector<Divergence> judge(const LanguageModel& model, const LanguageModel& dense,
                              const std::vector<JudgedText>& texts, const EventSink& sink, const std::string& activity);

/// The likeliest continuations. Weights take at most about `memory_bytes`.
std::vector<std::string> answers_of(io::ModelSource& source, const LanguageModel& model,
                                    const std::vector<Opening>& openings, int64_t memory_bytes, const EventSink& sink);

/// Whether a model is of use at this divergence, and what that means, in words.
std::pair<bool, std::string> divergence_verdict(const Divergence& found);

}  // namespace palmette::language

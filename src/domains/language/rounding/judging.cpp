#include "domains/language/rounding/judging.h"

#include <ATen/ATen.h>

#include "domains/language/chat/chat_codec.h"
#include "domains/language/inference/generation.h"
#include "domains/language/text/windows.h"

namespace palmette::language {

std::vector<Divergence> judge(const LanguageModel& model, const LanguageModel& dense,
                              const std::vector<JudgedText>& texts, const EventSink& sink,
                              const std::string& activity) {
  std::vector<std::vector<Continuation>> parts(texts.size());
  std::ranges::transform(texts, parts.begin(), &JudgedText::sequences);
  std::vector<Divergence> found = divergences(model, dense, parts, sink, activity);
  Divergence all;
  for (size_t i = 0; i < texts.size(); ++i) {
    if (!texts[i].decides) continue;
    all.tokens += found[i].tokens;
    for (const auto mean :
         {&Divergence::kl, &Divergence::same_top_token, &Divergence::loss, &Divergence::reference_loss})
      all.*mean =
          std::lerp(all.*mean, found[i].*mean, static_cast<double>(found[i].tokens) / static_cast<double>(all.tokens));
  }
  found.push_back(all);
  return found;
}

std::vector<std::string> answers_of(io::ModelSource& source, const LanguageModel& model,
                                    const std::vector<Opening>& openings, int64_t memory_bytes, const EventSink& sink) {
  constexpr int64_t kTokens = 40;
  const DecoderConfig& c = model.config();
  const Detokenizer detokenizer(io::read_json(Tokenizer::locate(source)));
  const std::set<int64_t> ends = end_tokens_of(source);
  Progress progress(sink, "writing answers", static_cast<double>(kTokens * std::ssize(openings)));
  std::vector<std::string> answers(openings.size());
  std::vector<Request> requests;
  for (const Opening& opening : openings) {
    TokenIds prompt = opening_ids(opening.ids, c);
    prompt.erase(prompt.begin(), prompt.end() - std::min(std::ssize(prompt), (c.context + 1) / 2));
    Detokenizer::Stream stream(detokenizer);
    for (const int64_t id : prompt) stream.push(id);
    const auto take = [&, stream, &answer = answers[requests.size()]](int64_t id) mutable {
      progress.advance();
      answer += stream.push(id);
      return !ends.contains(id);
    };
    requests.push_back({.prompt = prompt, .tokens = std::min(kTokens, c.context - std::ssize(prompt)), .take = take});
  }
  generate_tokens(Decoder(model, memory_bytes), requests, std::ssize(requests), [] {});
  return answers;
}

std::pair<bool, std::string> divergence_verdict(const Divergence& found) {
  constexpr double kClose = 0.05, kUsable = 0.3, kDamaged = 1;
  const std::string figures =
      fmt::format("its KL divergence from the dense model is {:.3g}, and {:.1f}% of its top tokens are the same",
                  found.kl, 100 * found.same_top_token);
  if (found.kl <= kClose) return {true, fmt::format("The compressed model is close to the dense one: {}.", figures)};
  if (found.kl <= kUsable) return {true, fmt::format("The compressed model is somewhat worse: {}.", figures)};
  if (found.kl <= kDamaged)
    return {true,
            fmt::format("The compressed model is clearly worse: {}. Read its answers before you use it.", figures)};
  return {false, fmt::format("The compressed model is badly damaged: {}. Give it a larger budget.", figures)};
}

}  // namespace palmette::language

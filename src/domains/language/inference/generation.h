// Continuing prompts, several at a time.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "domains/language/inference/prefix_cache.h"
#include "domains/language/model/decoder.h"
#include "domains/language/model/sampling.h"
#include "domains/language/tokenizer/bpe.h"

namespace palmette::language {

/// One prompt to continue.
struct Request {
  TokenIds prompt;
  int64_t tokens;  ///< The most new ones.
  uint64_t seed;
};

/// Gets a request's index and its next token, and says whether to go on with it.
using TokenSink = std::function<bool(size_t, int64_t)>;

struct GenerationSpeed {
  int64_t prompt_tokens = 0;
  int64_t reused_tokens = 0;  ///< The prompt tokens that were not read again.
  double prompt_seconds = 0;
  int64_t decoded_tokens = 0;  ///< All but the first of each request, which comes with reading its prompt.
  double decoding_seconds = 0;

  [[nodiscard]] double prompt_rate() const;
  /// Tokens a second. If no request went beyond its first token, the time is that of the prompts.
  [[nodiscard]] double rate(int64_t requests) const;
};

/// Generates the requests' tokens. Up to `batch` requests share each reading of the weights, and one that ends gives
/// its place to the next. A request's tokens do not depend on the others, except through rounding. `heartbeat` is
/// called during long prompts. Fewer run together if the memory cannot hold their caches, and one that cannot run alone
/// is refused.
GenerationSpeed generate_tokens(const Decoder& decoder, const std::vector<Request>& requests, int64_t batch,
                                const Sampling& sampling, const TokenSink& take, const std::function<void()>& heartbeat,
                                PrefixCache* prefixes = nullptr);

/// Returns a decoder that holds as much of the model as fits in memory.
Decoder resident_decoder(const LanguageModel& model, const EventSink& sink);

/// Greedy decoding of one sequence, for about a second.
double measure_tokens_per_second(const LanguageModel& model, const EventSink& sink, const std::string& activity);

}  // namespace palmette::language

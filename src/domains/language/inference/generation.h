// Continuing prompts, several at a time.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include <list>
#include "core/random.h"
#include "domains/language/inference/prefix_cache.h"
#include "domains/language/model/decoder.h"
#include "domains/language/model/sampling.h"
#include "domains/language/tokenizer/bpe.h"

namespace palmette::language {

/// One prompt to continue.
struct Request {
  TokenIds prompt;
  int64_t tokens;  ///< The most new ones.
  uint64_t seed = 0;
  Sampling sampling{.temperature = 0};
  Penalties penalties;
  std::function<bool(int64_t)> take;  ///< Gets the next token, and says whether to go on.
  std::function<bool()> is_abandoned = [] { return false; };
};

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

/// Continuous batching. Up to `batch` requests share each reading of the weights, and one that ends gives its place to
/// the next. A request's tokens do not depend on the others, except through rounding.
class Batcher {
 public:
  /// What of a request goes into the prefix cache.
  enum class Keeps : uint8_t { kNothing, kPrompt, kAll };

  /// `prefixes` may be null.
  Batcher(const Decoder& decoder, int64_t batch, PrefixCache* prefixes);

  /// Refuses a request that could not run even alone.
  void require_fits(const Request& request) const;
  /// Whether there is a place and memory for it. There is none while another prompt is being read.
  [[nodiscard]] bool admits(const Request& request) const;
  void add(Request request, Keeps keeps);
  /// Reads up to so many tokens of the latest prompt. Returns false if none was left.
  bool read(int64_t tokens);
  /// Draws a token for each request whose prompt has been read.
  void decode();
  [[nodiscard]] bool is_idle() const { return running_.empty() && reading_.empty(); }

  GenerationSpeed speed;

 private:
  struct Running {
    Request request;
    Keeps keeps;
    TokenIds tokens;  // The prompt's, and then the new ones.
    Random random;
    Sequences cache;
  };

  [[nodiscard]] double bytes_of(const Request& request) const;
  /// Draws the next token of each of these, and drops those that end.
  void advance(std::list<Running>& some, const at::Tensor& logits);

  const Decoder& decoder_;
  int64_t batch_;
  PrefixCache* prefixes_;
  double room_;
  std::list<Running> reading_, running_;
};

/// Runs the requests to their ends. `heartbeat` is called during long prompts.
GenerationSpeed generate_tokens(const Decoder& decoder, const std::vector<Request>& requests, int64_t batch,
                                const std::function<void()>& heartbeat, PrefixCache* prefixes = nullptr);

/// Returns a decoder that holds as much of the model as fits in memory.
Decoder resident_decoder(const LanguageModel& model, const EventSink& sink);

/// Greedy decoding of one sequence, for about a second.
double measure_tokens_per_second(const LanguageModel& model, const EventSink& sink, const std::string& activity);

}  // namespace palmette::language

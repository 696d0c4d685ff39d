#include "domains/language/inference/generation.h"

#include <ATen/ATen.h>

#include <list>

#include "core/device.h"
#include "core/progress.h"
#include "core/random.h"
#include "domains/language/model/memory_use.h"
#include "ops/device.h"
#include "ops/parallel.h"

namespace palmette::language {
double GenerationSpeed::prompt_rate() const { return static_cast<double>(prompt_tokens) / prompt_seconds; }

double GenerationSpeed::rate(int64_t requests) const {
  return decoded_tokens > 0 ? static_cast<double>(decoded_tokens) / decoding_seconds
                            : static_cast<double>(requests) / prompt_seconds;
}

Batcher::Batcher(const Decoder& decoder, int64_t batch, PrefixCache* prefixes)
    : decoder_(decoder), batch_(batch), prefixes_(prefixes), room_(0.7 * static_cast<double>(decoder.free_bytes())) {}

// That is its cache, which a GPU pads, a token's activations, and its logits with the copies that sampling sorts and
// sums.
double Batcher::bytes_of(const Request& request) const {
  constexpr double kBytesPerLogit = 32;
  const DecoderConfig& config = decoder_.model().config();
  return cache_bytes(config, std::ssize(request.prompt) + request.tokens + 15) + activation_bytes(config, 1) +
         kBytesPerLogit * static_cast<double>(config.vocabulary);
}

void Batcher::require_fits(const Request& request) const {
  if (bytes_of(request) <= room_) return;
  require_memory(bytes_of(request), decoder_.model().device(),
                 fmt::format("--tokens {} after a prompt of {} tokens", request.tokens, request.prompt.size()),
                 "Lower it, or shorten the prompt.");
}

bool Batcher::admits(const Request& request) const {
  double bytes = bytes_of(request);
  for (const Running& other : running_) bytes += bytes_of(other.request);
  return reading_.empty() && (running_.empty() || (std::ssize(running_) < batch_ && bytes <= room_));
}

void Batcher::add(Request request, Keeps keeps) {
  const Stopwatch clock;
  Running added{{},
                prefixes_ != nullptr ? keeps : Keeps::kNothing,
                request.prompt,
                Random(request.seed),
                decoder_.start(1, std::ssize(request.prompt) + request.tokens - 1)};
  if (prefixes_ != nullptr)
    speed.reused_tokens += added.cache.length = prefixes_->restore(PrefixCache::names_of(added.tokens), added.cache, 0);
  added.request = std::move(request);
  speed.prompt_tokens += std::ssize(added.tokens);
  reading_.push_back(std::move(added));
  speed.prompt_seconds += clock.seconds();
}

bool Batcher::read(int64_t tokens) {
  std::erase_if(reading_, [](const Running& r) { return r.request.is_abandoned(); });
  if (reading_.empty()) return false;
  const Stopwatch clock;
  Running& r = reading_.front();
  const double fitting = room_ / 8 / activation_bytes(decoder_.model().config(), 1);
  tokens = std::llround(std::clamp(fitting, 1.0, static_cast<double>(tokens)));
  const at::Tensor logits =
      decoder_.step(at::tensor(r.tokens).slice(0, r.cache.length, r.cache.length + tokens).unsqueeze(0), {&r.cache});
  if (r.cache.length == std::ssize(r.tokens)) {
    if (r.keeps != Keeps::kNothing) prefixes_->keep(PrefixCache::names_of(r.tokens), r.cache, 0);
    advance(reading_, logits);
    running_.splice(running_.end(), reading_);
  }
  speed.prompt_seconds += clock.seconds();
  return true;
}

void Batcher::decode() {
  std::erase_if(running_, [](const Running& r) { return r.request.is_abandoned(); });
  if (running_.empty()) return;
  const Stopwatch clock;
  TokenIds last;
  std::vector<Sequences*> caches;
  for (Running& r : running_) {
    last.push_back(r.tokens.back());
    caches.push_back(&r.cache);
  }
  advance(running_, decoder_.step(at::tensor(last).unsqueeze(1), caches));
  speed.decoded_tokens += std::ssize(last);
  speed.decoding_seconds += clock.seconds();
}

void Batcher::advance(std::list<Running>& some, const at::Tensor& logits) {
  int64_t row = 0;
  for (auto first = some.begin(); first != some.end();) {  // Neighbours that are sampled alike go together.
    const Sampling sampling = first->request.sampling;
    std::vector<double> uniforms;
    for (auto r = first; r != some.end() && r->request.sampling == sampling; ++r, ++row) {
      r->request.penalties.apply(logits[row], r->tokens, r->request.prompt.size());
      uniforms.push_back(r->random.uniform());
    }
    const at::Tensor drawn =
        sample_tokens(logits.slice(0, row - std::ssize(uniforms), row), sampling, at::tensor(uniforms, at::kDouble));
    for (const int64_t token : std::span(drawn.const_data_ptr<int64_t>(), drawn.numel())) {
      first->tokens.push_back(token);
      const bool goes_on = first->request.take(token) &&
                           std::ssize(first->tokens) < std::ssize(first->request.prompt) + first->request.tokens;
      if (!goes_on && first->keeps == Keeps::kAll)
        prefixes_->keep(PrefixCache::names_of(first->tokens), first->cache, 0);
      first = goes_on ? std::next(first) : some.erase(first);
    }
  }
}

GenerationSpeed generate_tokens(const Decoder& decoder, const std::vector<Request>& requests, int64_t batch,
                                const std::function<void()>& heartbeat, PrefixCache* prefixes) {
  constexpr int64_t kPromptChunk = 1024;
  Batcher batcher(decoder, batch, prefixes);
  for (const Request& request : requests) batcher.require_fits(request);
  for (const Request& request : requests) {
    while (!batcher.admits(request)) batcher.decode();
    batcher.add(request, &request != &requests.back() ? Batcher::Keeps::kPrompt : Batcher::Keeps::kNothing);
    while (batcher.read(kPromptChunk)) heartbeat();
  }
  while (!batcher.is_idle()) batcher.decode();
  return batcher.speed;
}

Decoder resident_decoder(const LanguageModel& model, const EventSink& sink) {
  // Packed weights are mapped, so they take no memory that the system cannot reclaim.
  const bool mapped = ops::traits_of(model.device()).main_memory && model.weights().packed() != nullptr;
  const int64_t room = mapped ? INT64_MAX : available_memory(model.device()) / 5 * 4;
  if (room < Decoder::weight_bytes(model)) {
    emit(sink, Event::Kind::kWarning,
         "the model does not fit in the memory of its device, so a part is read again for every token. A packed copy "
         "is faster.");
  }
  return {model, room, sink};
}

double measure_tokens_per_second(const LanguageModel& model, const EventSink& sink, const std::string& activity) {
  constexpr int64_t kFewest = 8;
  const Decoder decoder = resident_decoder(model, sink);
  const int64_t most = std::min<int64_t>(128, model.config().context);
  Progress progress(sink, activity, 1);
  const Stopwatch clock;
  int64_t count = 0;
  const auto take = [&](int64_t) {
    progress.set(clock.seconds());
    return ++count < kFewest || clock.seconds() < 1;
  };
  return generate_tokens(decoder, {{.prompt = {0}, .tokens = most, .take = take}}, 1, [] {}).rate(1);
}

}  // namespace palmette::language

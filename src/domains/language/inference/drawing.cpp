#include "domains/language/inference/drawing.h"

#include "core/text.h"
#include "domains/caching/policies/policy.h"

namespace palmette::language {

Request drawing_of(const GenerateOptions& o, const EventSink& sink) {
  const bool filtered = o.top_k || o.top_p;
  const Sampling sampling{.temperature = o.temperature.value_or(filtered ? 1 : 0),
                          .top_k = o.top_k.value_or(INT64_MAX),
                          .top_p = o.top_p.value_or(1)};
  const double penalty = o.repetition_penalty.value_or(1);
  require(sampling.temperature >= 0 && sampling.temperature < 1e6, "--temperature is {}, outside [0, 1e6)",
          sampling.temperature);
  require(sampling.top_k >= 1, "--top-k is {}; it must be at least 1", sampling.top_k);
  require(sampling.top_p > 0 && sampling.top_p <= 1, "--top-p is {}, outside (0, 1]", sampling.top_p);
  require(penalty >= 0.01 && penalty <= 100, "--repetition-penalty is {}, outside [0.01, 100]", penalty);
  require(sampling.temperature > 0 || !filtered, "--top-k and --top-p would have no effect at --temperature 0");
  if (sampling.temperature == 0 && o.seed)
    emit(sink, Event::Kind::kWarning,
         "every --seed gives the same text at temperature 0. Give a --temperature to sample.");
  return {.sampling = sampling, .penalties = {.repetition = penalty}};
}

GenerateOptions with_model_defaults(GenerateOptions o, io::ModelSource& source, const EventSink& sink) {
  constexpr int64_t kTopK = 50;  // What transformers takes where the file has none.
  const auto path = o.model_defaults ? source.find("generation_config.json") : std::nullopt;
  if (!path) return o;
  const io::Json own = io::read_json(*path);
  io::reading(path->string(), [&] {
    if (!o.repetition_penalty) o.repetition_penalty = io::value_or(own, "repetition_penalty", 1.0);
    if (o.temperature == 0 || !(io::value_or(own, "do_sample", false) || o.temperature || o.top_k || o.top_p)) return;
    if (!o.temperature) o.temperature = io::value_or(own, "temperature", 1.0);
    if (o.temperature == 0) return;
    if (const int64_t most = io::value_or(own, "top_k", kTopK); !o.top_k && most > 0) o.top_k = most;
    if (!o.top_p) o.top_p = io::value_or(own, "top_p", 1.0);
  });
  for (const char* key :
       {"min_p", "typical_p", "num_beams", "no_repeat_ngram_size", "suppress_tokens", "bad_words_ids"}) {
    if (const io::Json& value = io::member(own, key); !value.is_null() && value != 0 && value != 1)
      emit(sink, Event::Kind::kWarning, fmt::format("the model's default for {} is not applied", key));
  }
  return o;
}

std::unique_ptr<PrefixCache> prefix_cache_of(const GenerateOptions& o) {
  const double bytes = 1e9 * o.prefix_memory.value_or(1);
  require(bytes >= 0 && bytes <= 1e15, "--prefix-memory is {}, outside [0, 1e6]", bytes / 1e9);
  require((o.prompts.size() != 1 && o.messages.empty()) || (!o.prefix_memory && o.prefix_policy.empty()),
          "--prefix-memory and --prefix-policy would have no effect on a single prompt");
  require(bytes >= 1 || o.prefix_policy.empty(), "--prefix-policy would have no effect with --prefix-memory 0");
  if (bytes < 1) return nullptr;
  const std::string policy = o.prefix_policy.empty() ? PrefixCache::kUsualPolicy : lower_case(o.prefix_policy);
  require(caching::policy_kind(policy).foresight == caching::Foresight::kNone,
          "--prefix-policy {} needs to know the prompts to come. Choose one that takes no predictions.", policy);
  return std::make_unique<PrefixCache>(o.prefix_memory ? std::optional(static_cast<int64_t>(bytes)) : std::nullopt,
                                       policy);
}

}  // namespace palmette::language

#include "domains/language/model/config.h"

#include <fmt/ranges.h>

#include "domains/language/model/families/family.h"

namespace palmette::language {
namespace {

using io::Json;
using io::value_or;

/// Documents follow one another's end token in training, so that serves where there is no start token.
int64_t start_token(const Json& json, int64_t vocabulary) {
  for (const char* key : {"bos_token_id", "eos_token_id"}) {
    const Json& value = io::member(json, key);
    const Json& id = value.is_array() && !value.empty() ? value[0] : value;
    if (id.is_number_unsigned() && std::cmp_less(id.get<uint64_t>(), vocabulary)) return id;
  }
  return -1;
}

/// Refuses the keys by which transformers makes another model of any family.
void require_plain_decoder(const Json& json) {
  require(io::member(json, "quantization_config").is_null(),
          "quantized models ('quantization_config') are not supported");
  require(!json.contains("is_causal") || json["is_causal"] == true,
          "'is_causal' is {}, so each token also attends to those after it. Only causal models are supported; to prune "
          "this one, call palmette.prune in Python.",
          io::excerpt(io::member(json, "is_causal")));
  require(!json.contains("configuration_files"),
          "'configuration_files' makes transformers choose another config by its own version. Put that one in "
          "config.json.");
}

}  // namespace

DecoderConfig text_only(DecoderConfig config) {
  config.vision = nullptr;
  config.adapters = {};
  return config;
}

DecoderConfig parse_config(const Json& json) {
  DecoderConfig config{.family = io::text_of(json, "model_type")};
  require(config.family != "gemma3",
          "this Gemma 3 has an encoder of images, which is not supported. To keep its text model, load it with "
          "transformers, and call model.model.language_model.save_pretrained.");
  const auto family = families().find(config.family);
  if (family == families().end()) {
    std::vector<std::string> known;
    for (const auto& [name, other] : families()) known.push_back(name);
    refuse(
        "the architecture (model_type) '{}' is not supported; these are: {}. To prune any other, load it in Python and "
        "call palmette.prune(model, batches); palmette.save_packed then stores it small.",
        config.family, fmt::join(known, ", "));
  }
  Json whole = family->second.defaults;
  whole.update(json);
  family->second.parse(whole, config);
  require_plain_decoder(json);
  config.tied = value_or(whole, "tie_word_embeddings", false);
  if (!config.vision) config.start_token = start_token(json, config.vocabulary);
  return config;
}

}  // namespace palmette::language

#pragma once

#include "core/device.h"
#include "domains/language/chat/chat_codec.h"
#include "domains/language/inference/generation.h"
#include "palmette/jobs/generate.h"

namespace palmette::language {

/// A model in memory, with all that it takes to answer requests. Any thread may turn text into its tokens and back.
struct LoadedModel {
  /// With `needs_template`, it refuses a model that has none.
  LoadedModel(const GenerateOptions& options, bool needs_template, const EventSink& sink);

  [[nodiscard]] bool ends_at(int64_t token) const { return end_tokens.contains(token); }

  CurrentDevice current;
  io::ModelSource source;
  DecoderConfig config;
  Request drawing;  ///< How tokens are drawn, where a request does not say.
  std::unique_ptr<PrefixCache> prefixes;
  std::optional<ChatCodec> codec;
  Tokenizer tokenizer;
  Detokenizer detokenizer;
  std::set<int64_t> end_tokens;
  LanguageModel model;
  Decoder decoder;
};

}  // namespace palmette::language

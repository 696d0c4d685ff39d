#include "domains/language/serving/loaded_model.h"

#include "domains/language/inference/drawing.h"

namespace palmette::language {

LoadedModel::LoadedModel(const GenerateOptions& options, bool needs_template, const EventSink& sink)
    : current(options.device),
      source(options.model, sink),
      config(read_config(source)),
      drawing(drawing_of(with_model_defaults(options, source, sink), sink)),
      prefixes(prefix_cache_of(options)),
      codec(needs_template || !options.chat_template.empty() || ChatTemplate::of(source)
                ? std::optional(ChatCodec::load(source, config, options.chat_template))
                : std::nullopt),
      tokenizer(Tokenizer::load(source)),
      detokenizer(io::reading(source.name(), [&] { return Detokenizer(io::read_json(Tokenizer::locate(source))); })),
      end_tokens(end_tokens_of(source)),
      model(source, current.device, sink),
      decoder(resident_decoder(model, sink)) {
  if (codec) end_tokens.insert(codec->end_token());
}

}  // namespace palmette::language

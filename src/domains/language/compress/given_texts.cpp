#include "domains/language/compress/given_texts.h"

#include "core/device.h"
#include "io/sha256.h"

namespace palmette::language {

GivenTexts read_texts(const TextOptions& options, int64_t windows, int64_t window, io::ModelSource& source,
                      const DecoderConfig& config, const EventSink& sink) {
  const Tokenizer tokenizer = Tokenizer::load(source);
  const io::Reading how{options.reading, sink};
  const auto text = [&](const fs::path& path) {
    return TextSource{.file = {path, options.text_field, how},
                      .tokenizer = tokenizer,
                      .vocabulary = config.vocabulary,
                      .length = window,
                      .spelling = Spelling(source)};
  };
  GivenTexts texts;
  if (options.calibration.empty() && config.vision) {
    emit(sink, Event::Kind::kWarning,
         "the model will be calibrated for text alone. Give conversations with images as --calibration.");
  } else if (!options.calibration.empty() && options.text_field.empty() &&
             (!options.chat_template.empty() || holds_conversations(options.calibration, how))) {
    texts.chats = std::make_unique<ShownChats>(source, config, options.chat_template);
    texts.calibration.ids =
        texts.chats->windows(options.calibration, windows, window, options.seed, how, options.ignore_fields);
  } else if (!options.calibration.empty() && !options.eval.empty()) {
    const DisjointWindows both = disjoint_windows(text(options.calibration), windows, options.seed, text(options.eval),
                                                  options.eval_windows, sink);
    texts = {both.calibration, both.scoring};
  } else if (!options.calibration.empty()) {
    texts.calibration = calibration_windows(text(options.calibration), windows, options.seed);
  }
  require(texts.chats || options.ignore_fields.empty(),
          "--ignore-field would have no effect: --calibration holds no conversations");
  require(texts.chats || options.chat_template.empty(),
          "--template would have no effect: --calibration holds no conversations");
  if (!options.eval.empty() && !texts.eval.ids.defined()) {
    texts.eval = scoring_windows(text(options.eval), options.eval_windows);
    if (texts.chats) texts.eval.ids = windows_apart_from(texts.calibration.ids, texts.eval.ids, sink);
  }
  require_field_applies(options.text_field, options.reading, {texts.calibration, texts.eval});
  return texts;
}

int64_t memory_bytes_of(std::optional<double> gigabytes) {
  const double own = gigabytes.value_or(1.2);
  require(own > 0 && own < 1e6, "--memory is {}; it must be a positive number of gigabytes", own);
  return static_cast<int64_t>(own * 1e9);
}

// Each token has an id, and either the random number that draws it or a copy in the text that it is cut from.
void require_memory_for_windows(int64_t samples, int64_t held_out, int64_t window) {
  require_memory(16 * static_cast<double>(samples + held_out) * static_cast<double>(window), at::kCPU,
                 fmt::format("--samples {} and --held-out {} with --window {}", samples, held_out, window),
                 "Lower one of them.");
}

std::string hash_of(const at::Tensor& tokens) {
  const at::Tensor ids = tokens.contiguous();
  return io::sha256({static_cast<const char*>(ids.const_data_ptr()), ids.nbytes()});
}

std::string stamp_of(io::ModelSource& source, const io::Weights& weights) {
  std::string stamp = io::read_json(source.get("config.json")).dump();
  for (const fs::path& file : weights.files()) {
    stamp += fmt::format("{} {} {}\n", file.filename().string(), fs::file_size(file),
                         fs::last_write_time(file).time_since_epoch().count());
  }
  return io::sha256(stamp);
}

std::string GivenTexts::hash() const {
  return calibration.ids.defined() ? hash_of(calibration.ids) + (chats ? chats->hash() : "") : "written by the model";
}

}  // namespace palmette::language

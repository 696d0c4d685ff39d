#include "palmette/jobs/generate.h"

#include <set>

#include "core/device.h"
#include "core/plain_tensors.h"
#include "core/progress.h"
#include "core/random.h"
#include "core/text.h"
#include "domains/language/chat/shown_chats.h"
#include "domains/language/inference/asked_chat.h"
#include "domains/language/inference/completion_writer.h"
#include "domains/language/inference/drawing.h"
#include "domains/language/inference/generation.h"
#include "domains/language/text/corpus.h"
#include "domains/language/text/windows.h"
#include "domains/language/tokenizer/detokenizer.h"
#include "domains/language/tokenizer/spelling.h"
#include "domains/language/tokenizer/tokenizer.h"
#include "io/tables/records.h"
#include "io/text/encoding.h"
#include "tuning/tuning.h"

namespace palmette {
namespace {

constexpr int64_t kUsualTokens = 128;
constexpr int64_t kLargestBatch = 4096;

std::vector<std::string> prompts_of(const GenerateOptions& o, const EventSink& sink) {
  require(std::ranges::count(std::array{o.prompts.empty(), o.prompt_file.empty(), o.messages.empty()}, false) == 1,
          "give either --prompt TEXT, --prompt-file FILE or --messages FILE");
  require(o.text_field.empty() || !o.prompt_file.empty(), "--text-field would have no effect without --prompt-file");
  if (o.prompt_file.empty()) io::Reading{o.reading}.forbid_table_options("there is no --prompt-file");
  if (!o.messages.empty()) return {""};
  return o.prompts.empty() ? language::read_prompts({o.prompt_file, o.text_field, {o.reading, sink}}) : o.prompts;
}

void require_spelled(const std::vector<std::string>& prompts, const io::Json& tokenizer, const EventSink& sink) {
  language::Spelling spelling(tokenizer);
  for (const std::string& prompt : prompts) spelling.add(prompt);
  spelling.require_known(prompts.size() == 1 ? "the prompt" : "the prompts", sink, /*most=*/0.25);
}

std::set<int64_t> stop_tokens_of(const GenerateOptions& o, io::ModelSource& source, int64_t vocabulary) {
  std::set<int64_t> tokens = o.ignore_eos ? std::set<int64_t>() : language::end_tokens_of(source);
  for (const int64_t id : o.stop_tokens) {
    require(id >= 0 && id < vocabulary, "--stop-token {} is outside the model's {} tokens", id, vocabulary);
    tokens.insert(id);
  }
  return tokens;
}

std::string name_of(const GenerateOptions& o, size_t index, const std::string& prompt) {
  if (!o.messages.empty()) return "--messages";
  if (o.prompts.size() == 1) return "the prompt";
  return fmt::format("{}prompt {} ({})", o.prompts.empty() ? o.prompt_file.string() + ", " : "", index + 1,
                     io::excerpt(prompt));
}

/// Refuses options that are wrong for any model, and returns the most prompts that run at once.
int64_t checked_batch(const GenerateOptions& options) {
  if (!options.model_defaults) std::ignore = language::drawing_of(options, {});  // Before the model is fetched.
  require(options.tokens.value_or(1) >= 1, "--tokens must be at least 1");
  const int64_t batch = options.batch.value_or(16);
  require(batch >= 1 && batch <= kLargestBatch, "--batch is {}, outside [1, {}]", batch, kLargestBatch);
  require(!options.batch || (options.prompts.size() != 1 && options.messages.empty()),
          "--batch would have no effect on a single prompt");
  for (const std::string& stop : options.stop) {
    require(!stop.empty() && io::valid_utf8_prefix(stop) == stop.size(), "a --stop text is empty or not valid UTF-8");
  }
  return batch;
}

language::Request request_of(language::Request request, const language::TokenIds& prompt,
                             const language::DecoderConfig& config, std::optional<int64_t> tokens) {
  const language::TokenIds ids = language::opening_ids(prompt, config);
  language::require_in_vocabulary(ids, config.vocabulary);
  const int64_t room = config.context + 1 - std::ssize(ids);  // The last new token is not read.
  require(room >= 1, "it has {} tokens, beyond the model's context of {}", ids.size(), config.context);
  require(tokens.value_or(1) <= room,
          "its {} tokens and {} new ones are beyond the model's context of {}. Use --tokens {} or fewer.", ids.size(),
          tokens.value_or(1), config.context, room);
  std::tie(request.prompt, request.tokens) = std::pair(ids, tokens.value_or(std::min(kUsualTokens, room)));
  return request;
}

}  // namespace

GenerateResult generate(const GenerateOptions& options, const EventSink& sink) {
  const Stopwatch clock;
  const PlainTensors plain;
  const ops::ChooserScope tuned(tuning::chooser_of(tuning::stored_tuning(sink)));
  const int64_t batch = checked_batch(options);
  const auto prefixes = language::prefix_cache_of(options);
  const CurrentDevice current(options.device);
  const at::Device device = current.device;
  const std::vector<std::string> prompts = prompts_of(options, sink);
  io::ModelSource source(options.model, sink);
  const language::DecoderConfig config = language::read_config(source);
  const language::Request drawing = language::drawing_of(language::with_model_defaults(options, source, sink), sink);
  std::set<int64_t> stop_tokens = stop_tokens_of(options, source, config.vocabulary);
  require(options.images.empty() || config.vision, "--image is given, and {} reads only text", options.model);
  const auto chats = language::is_a_chat(options)
                         ? std::make_unique<language::ShownChats>(source, config, options.chat_template)
                         : nullptr;
  if (chats && !options.ignore_eos) stop_tokens.insert(chats->codec().end_token());
  const fs::path tokenizer_path = language::Tokenizer::locate(source);
  const io::Json tokenizer_file = io::read_json(tokenizer_path);
  const auto tokenizer = io::reading(tokenizer_path.string(), [&] { return language::Tokenizer(tokenizer_file); });
  const auto detokenizer = io::reading(tokenizer_path.string(), [&] { return language::Detokenizer(tokenizer_file); });

  require_spelled(prompts, tokenizer_file, sink);

  std::vector<language::Request> requests;
  std::vector<language::CompletionWriter> writers;
  Random seeds(options.seed.value_or(0));
  double total = 0;
  for (size_t i = 0; i < prompts.size(); ++i) {
    language::Request& request = requests.emplace_back(io::reading(name_of(options, i, prompts[i]), [&] {
      return request_of(drawing,
                        chats ? language::asked_chat(*chats, options, prompts[i], sink) : tokenizer.encode(prompts[i]),
                        config, options.tokens);
    }));
    request.seed = seeds.next();
    Completion& completion = writers.emplace_back(detokenizer, request.prompt, options.stop).completion;
    completion.prompt = prompts[i];
    if (config.vision)
      std::ranges::replace_if(completion.prompt_ids, [](int64_t id) { return id < 0; }, config.vision->image_token);
    total += static_cast<double>(request.tokens);
  }

  language::LanguageModel model(source, device, sink);
  if (chats) model.show(chats->embeddings(model, sink));
  const language::Decoder decoder = language::resident_decoder(model, sink);
  Progress progress(sink, "generating", total);
  auto unreported = writers.cbegin();
  const auto take = [&](size_t i, int64_t token) {
    const Completion& completion = writers[i].completion;
    const int64_t left = requests[i].tokens - std::ssize(completion.ids);
    std::string ending = stop_tokens.contains(token) ? "token" : "";
    if (ending.empty() && left == 1)
      ending = requests[i].tokens < options.tokens.value_or(kUsualTokens) ? "context" : "length";
    const std::string text = writers[i].add(token, ending);
    if (prompts.size() == 1) {
      emit(sink, Event::Kind::kText, text);
    } else {
      progress.advance(completion.stop_reason.empty() ? 1 : static_cast<double>(left));
    }
    for (; unreported != writers.cend() && !unreported->completion.stop_reason.empty(); ++unreported) {
      if (options.on_completion) options.on_completion(unreported->completion);
    }
    return completion.stop_reason.empty();
  };
  for (size_t i = 0; i < requests.size(); ++i) requests[i].take = std::bind_front(take, i);
  const language::GenerationSpeed speed =
      language::generate_tokens(decoder, requests, batch, [&] { progress.advance(0); }, prefixes.get());
  GenerateResult result;
  for (language::CompletionWriter& writer : writers) result.completions.push_back(std::move(writer.completion));
  result.reused_tokens = speed.reused_tokens;
  result.tokens_per_second = speed.rate(std::ssize(requests));
  result.prompt_tokens_per_second = speed.prompt_rate();
  result.seconds = clock.seconds();
  return result;
}

}  // namespace palmette

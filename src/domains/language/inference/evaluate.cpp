#include "palmette/jobs/evaluate.h"

#include "core/device.h"
#include "core/plain_tensors.h"
#include "core/progress.h"
#include "domains/language/chat/shown_chats.h"
#include "domains/language/inference/choices.h"
#include "domains/language/inference/divergence.h"
#include "domains/language/inference/perplexity.h"
#include "domains/language/text/windows.h"
#include "domains/language/tokenizer/spelling.h"
#include "io/sha256.h"
#include "io/tables/records.h"
#include "tuning/tuning.h"

namespace palmette {

namespace {

/// Opens the model of --against, if there is one.
std::unique_ptr<language::LanguageModel> reference_of(const EvaluateOptions& options, io::ModelSource& source,
                                                      int64_t window, at::Device device, const EventSink& sink) {
  if (options.against.empty()) return nullptr;
  io::ModelSource other(options.against, sink);
  language::require_same_tokens(source, other);
  const int64_t context = language::read_config(other).context;
  require(window <= context, "a window has {} tokens, and the context of {} is {}. Lower --window.", window,
          other.name(), context);
  return std::make_unique<language::LanguageModel>(other, device, sink);
}

void compare(const language::LanguageModel& model, const language::LanguageModel& reference,
             const std::vector<language::Continuation>& sequences, const EventSink& sink, EvaluateResult& result) {
  const language::Divergence found = language::divergences(model, reference, {sequences}, sink, "scoring")[0];
  result.perplexity = std::exp(found.loss);
  result.kl = found.kl;
  result.same_top_token = found.same_top_token;
  result.against_perplexity = std::exp(found.reference_loss);
}

EvaluateResult evaluate_answers(const EvaluateOptions& options, io::ModelSource& source, at::Device device,
                                const EventSink& sink) {
  const language::DecoderConfig config = language::read_config(source);
  require(options.windows.value_or(1) >= 1, "--windows must be at least 1");
  language::ShownChats shown(source, config, options.chat_template);
  const std::vector<language::Chat> chats = shown.answered(options.text, options.windows.value_or(INT64_MAX),
                                                           std::min(options.window.value_or(INT64_MAX), config.context),
                                                           {options.reading, sink}, options.ignore_fields);
  EvaluateResult result{.windows = std::ssize(chats),
                        .text_sha256 = io::sha256(File(options.text, File::Mode::kRead)),
                        .conversations = std::ssize(chats)};
  std::vector<language::Continuation> sequences;
  for (const language::Chat& chat : chats) {
    const auto first = std::find(chat.trained.begin() + 1, chat.trained.end(), true);
    sequences.push_back({chat.ids, first - chat.trained.begin(), chat.trained});
    result.tokens += std::count(first, chat.trained.end(), true);
    result.window = std::max(result.window, std::ssize(chat.ids));
  }
  language::LanguageModel model(source, device, sink);
  model.show(shown.embeddings(model, sink));
  if (const auto reference = reference_of(options, source, result.window, device, sink)) {
    const auto has_an_image = [](const language::Chat& chat) { return std::ranges::min(chat.ids) < 0; };
    require(std::ranges::none_of(chats, has_an_image),
            "--against compares models on text alone, and these conversations have images");
    compare(model, *reference, sequences, sink, result);
    return result;
  }
  const std::vector<double> sums = language::losses(model, sequences, sink, "scoring");
  result.perplexity = std::exp(std::reduce(sums.begin(), sums.end()) / static_cast<double>(result.tokens));
  return result;
}

}  // namespace

EvaluateResult evaluate(const EvaluateOptions& options, const EventSink& sink) {
  const Stopwatch clock;
  const PlainTensors plain;
  const ops::ChooserScope tuned(tuning::chooser_of(tuning::stored_tuning(sink)));
  const CurrentDevice current(options.device);
  const at::Device device = current.device;
  io::ModelSource source(options.model, sink);
  if (options.text_field.empty() &&
      (!options.chat_template.empty() || language::holds_conversations(options.text, {options.reading, sink}))) {
    EvaluateResult result = evaluate_answers(options, source, device, sink);
    result.seconds = clock.seconds();
    return result;
  }
  require(options.chat_template.empty() && options.ignore_fields.empty(),
          "--template and --ignore-field would have no effect: --text holds no conversations");
  const language::DecoderConfig config = language::read_config(source);
  const int64_t length = language::window_length(config, options.window);
  const language::TextWindows text =
      language::scoring_windows({.file = {options.text, options.text_field, {options.reading, sink}},
                                 .tokenizer = language::Tokenizer::load(source),
                                 .vocabulary = config.vocabulary,
                                 .length = length,
                                 .spelling = language::Spelling(source)},
                                options.windows);
  language::require_field_applies(options.text_field, options.reading, {text});
  EvaluateResult result{.windows = text.ids.size(0),
                        .window = length,
                        .text_sha256 = text.sha256,
                        .tokens = text.ids.size(0) * (length - 1)};
  const auto reference = reference_of(options, source, length, device, sink);
  const language::LanguageModel model(source, device, sink);
  if (reference) {
    compare(model, *reference, language::continuations_of(text.ids), sink, result);
  } else {
    result.perplexity = language::perplexity(model, text.ids, sink, "scoring");
  }
  result.seconds = clock.seconds();
  return result;
}

ChoiceResult evaluate_choices(const ChoiceOptions& options, const EventSink& sink) {
  const Stopwatch clock;
  const PlainTensors plain;
  const ops::ChooserScope tuned(tuning::chooser_of(tuning::stored_tuning(sink)));
  const CurrentDevice current(options.device);
  const at::Device device = current.device;
  io::FieldAudit audit(options.ignore_fields, "--ignore-field");
  const std::vector<language::Question> questions =
      language::read_questions(options.choices, {options.reading, sink}, audit);
  audit.require_ignored_seen();
  audit.report(options.choices.string(), sink);
  io::ModelSource source(options.model, sink);
  const language::DecoderConfig config = language::read_config(source);
  const language::Tokenizer tokenizer = language::Tokenizer::load(source);
  language::Spelling spelling(source);
  for (const language::Question& question : questions) {
    spelling.add(question.text);
    for (const std::string& choice : question.choices) spelling.add(choice);
  }
  spelling.require_known(options.choices.string(), sink);
  const std::vector<language::Continuation> continuations = io::reading(
      options.choices.string(), [&] { return language::choice_continuations(questions, tokenizer, config); });
  const std::vector<double> losses = language::losses({source, device, sink}, continuations, sink, "scoring");
  const language::Accuracy accuracy = language::accuracy_of(questions, losses);
  const auto freedom = static_cast<double>(std::max<size_t>(questions.size() - 1, 1));
  ChoiceResult result{.accuracy = accuracy.plain,
                      .normalized_accuracy = accuracy.normalized,
                      .standard_error = std::sqrt(accuracy.plain * (1 - accuracy.plain) / freedom)};
  auto loss = losses.begin();
  for (const language::Question& question : questions) {
    for (double& value : result.log_likelihoods.emplace_back(question.choices.size())) value = -*loss++;
  }
  result.seconds = clock.seconds();
  return result;
}

}  // namespace palmette

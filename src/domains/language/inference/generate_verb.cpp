// `palmette generate`.

#include "core/progress.h"
#include "domains/language/inference/asked_chat.h"
#include "domains/language/inference/drawing.h"
#include "domains/language/inference/template_field.h"
#include "palmette/jobs/generate.h"
#include "verbs/verb_table.h"

namespace palmette::language {
namespace {

/// The first completion's fields also stand at the top.
verbs::ResultFields<GenerateResult> generation_fields() {
  const auto one = verbs::ResultFields<Completion>()
                       .add("prompt", &Completion::prompt)
                       .add("prompt_tokens", &Completion::prompt_tokens)
                       .add("prompt_ids", &Completion::prompt_ids)
                       .add("text", &Completion::text)
                       .add("ids", &Completion::ids)
                       .add("stop_reason", &Completion::stop_reason);
  return verbs::ResultFields<GenerateResult>()
      .add("tokens_per_second", &GenerateResult::tokens_per_second)
      .add("prompt_tokens_per_second", &GenerateResult::prompt_tokens_per_second)
      .add("reused_tokens", &GenerateResult::reused_tokens)
      .add("seconds", &GenerateResult::seconds)
      .add("completions", &GenerateResult::completions, one)
      .merge(one.infos(), [one](const GenerateResult& r) { return one.json(r.completions.at(0)); });
}

/// The command streams a single prompt's text. Of several, it prints each when it is done.
GenerateResult generate_aloud(GenerateOptions options, const EventSink& sink) {
  bool streamed = false;
  int count = 0;
  const char* gap = language::is_a_chat(options) ? "\n\n" : "";  // An answer does not continue its prompt.
  options.on_completion = [&](const Completion& done) {
    emit(sink, Event::Kind::kText,
         streamed ? "\n" : fmt::format("--- {} ---\n{}{}{}\n", ++count, done.prompt, gap, done.text));
  };
  GenerateResult result = generate(options, [&](const Event& event) {
    streamed |= event.kind == Event::Kind::kText;
    sink(event);
  });
  emit(sink, Event::Kind::kNote,
       fmt::format("{:.1f} tokens a second, and {:.0f} of the prompt", result.tokens_per_second,
                   result.prompt_tokens_per_second));
  return result;
}

verbs::Outcome run_generation(const GenerateOptions& options, const verbs::Call& call) {
  const bool aloud = call.streams && call.front_end == verbs::FrontEnd::kCommand;
  require(aloud || !call.streams || options.prompts.size() == 1 || !options.messages.empty(),
          "on_text needs a single prompt");
  return {generation_fields().json(aloud ? generate_aloud(options, call.sink) : generate(options, call.sink))};
}

bool register_generate() {
  using O = GenerateOptions;
  using enum verbs::Need;
  verbs::VerbTable<O> table(
      {.name = "generate", .function = "generate", .summary = "Continue a prompt, or a file of them", .streams = true});
  table.model()
      .field(&O::prompts, {.name = "prompts",
                           .help = "The text to continue, or several",
                           .need = kLeading,
                           .front_end = verbs::FrontEnd::kPython})
      .field({.name = "prompt",
              .flag = "--prompt",
              .placeholder = "TEXT",
              .help = "The text to continue",
              .type = verbs::Type::kText,
              .front_end = verbs::FrontEnd::kCommand,
              .allows_empty = true},
             [](O& o, const verbs::Value& text) { o.prompts = {std::get<std::string>(text)}; })
      .field(&O::prompt_file,
             {"prompt_file", "--prompt-file", "FILE", "One prompt in each line, JSON record or CSV row"})
      .field(&O::text_field, {"text_field", "--text-field", "NAME", "Its field or column [prompt, or text]"})
      .field(&O::chat, {"chat", "--chat", "", "Give the prompt as a user's turn, in the model's chat template"})
      .field(&O::messages, {"messages",
                            "--messages",
                            "FILE",
                            "A conversation to answer, as JSON: a list of turns, or an object with messages and tools",
                            {},
                            verbs::Type::kJson})
      .field(&O::system, {.name = "system",
                          .flag = "--system",
                          .placeholder = "TEXT",
                          .help = "A system turn before it; implies --chat",
                          .allows_empty = true})
      .field(&O::chat_template, language::template_field())
      .field(&O::images,
             {"images", "--image", "FILE", "A PNG or JPEG that goes with it; may be repeated, and implies --chat"})
      .field(&O::batch, {"batch", "--batch", "N", "The most prompts to run at once [16]"})
      .field(&O::prefix_memory,
             {"prefix_memory", "--prefix-memory", "GB", "For the starts that prompts share; 0 keeps none [0.5]"})
      .field(&O::prefix_policy,
             {"prefix_policy", "--prefix-policy", "NAME", "The cache policy that decides which stay [lru]"});
  return language::sampling_fields(table)
      .field(&O::seed, {"seed", "--seed", "N", "For the draws [0]"})
      .group("Stopping")
      .field(&O::tokens, {"tokens", "--tokens", "N", "The most new tokens [128, or as many as the context holds]"})
      .field(&O::stop, {.name = "stop",
                        .flag = "--stop",
                        .placeholder = "TEXT",
                        .help = "Stop before this text; may be repeated",
                        .allows_empty = true})
      .field(&O::stop_tokens, {"stop_tokens", "--stop-token", "ID", "Stop at this token; may be repeated"})
      .field(&O::ignore_eos, {"ignore_eos", "--ignore-eos", "", "Go on past the model's end token"})
      .reading_text()
      .device()
      .runs(generation_fields().infos(), run_generation);
}

const bool kGenerateVerb = register_generate();

}  // namespace
}  // namespace palmette::language

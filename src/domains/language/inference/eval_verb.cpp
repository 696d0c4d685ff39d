// `palmette eval`, in its two forms.

#include "core/text.h"
#include "domains/language/inference/template_field.h"
#include "palmette/jobs/evaluate.h"
#include "verbs/verb_table.h"

namespace palmette::language {
namespace {

/// --dtype has one value so far, so it sets nothing.
const verbs::Field kDtype = {.name = "dtype",
                             .flag = "--dtype",
                             .placeholder = "TYPE",
                             .help = "The type to compute in [float32]",
                             .type = verbs::Type::kText,
                             .front_end = verbs::FrontEnd::kCommand};
constexpr auto kRequireFloat32 = [](auto& /*options*/, const verbs::Value& value) {
  require(std::get<std::string>(value) == "float32", "--dtype: '{}' is not one of float32",
          std::get<std::string>(value));
};

std::string perplexity_summary(const EvaluateOptions& options, const EvaluateResult& result) {
  std::vector<std::vector<std::string>> rows = {{"perplexity", fmt::format("{:.3f}", result.perplexity)}};
  if (result.kl && result.same_top_token && result.against_perplexity) {
    rows[0][1] += fmt::format(", against {:.3f} for {}", *result.against_perplexity, options.against);
    rows.push_back({"KL divergence", fmt::format("{:.4g}", *result.kl)});
    rows.push_back({"same top token", fmt::format("{:.1f}%", 100 * *result.same_top_token)});
  }
  if (result.conversations > 0) {
    rows.push_back(
        {"answers", fmt::format("{} tokens in {}", result.tokens, counted(result.conversations, "conversation"))});
  } else {
    rows.push_back({"windows", fmt::format("{} of {} tokens", result.windows, result.window)});
  }
  rows.push_back({"text sha256", result.text_sha256});
  rows.push_back({"time", fmt::format("{:.1f} s", result.seconds)});
  return verbs::aligned(rows);
}

std::string choices_summary(const ChoiceOptions& /*options*/, const ChoiceResult& result) {
  return verbs::aligned(
      {{"accuracy", fmt::format("{:.1f}% \u00B1 {:.1f}", 100 * result.accuracy, 100 * result.standard_error)},
       {"normalized by length", fmt::format("{:.1f}%", 100 * result.normalized_accuracy)},
       {"questions", std::to_string(result.log_likelihoods.size())},
       {"time", fmt::format("{:.1f} s", result.seconds)}});
}

bool register_perplexity() {
  using O = EvaluateOptions;
  using enum verbs::Need;
  return verbs::VerbTable<O>(
             {.name = "eval", .function = "evaluate", .summary = "Measure a language model's perplexity on a text"})
      .model()
      .field(&O::text, {"text", "--text", "FILE",
                        "Text, JSON Lines, Parquet or CSV; or conversations, whose answers are scored", kRequired})
      .field(&O::against, {.name = "against",
                           .flag = "--against",
                           .placeholder = "MODEL",
                           .help = "Also measure how far its predictions are from this model's",
                           .type = verbs::Type::kPath})
      .field(&O::text_field, {"text_field", "--text-field", "NAME", "Its field or column [text]"})
      .field(&O::window, {"window", "--window", "T", "Tokens in a window [512, or the context if shorter]"})
      .field(&O::windows, {"windows", "--windows", "N", "Score only the first N windows or conversations"})
      .field(&O::chat_template, language::template_field())
      .field(&O::ignore_fields, {"ignore_fields", "--ignore-field", "NAME", "Leave out this field of the records"})
      .field(kDtype, kRequireFloat32)
      .reading_text()
      .device()
      .runs(evaluate,
            verbs::ResultFields<EvaluateResult>()
                .add("perplexity", &EvaluateResult::perplexity)
                .add("kl", &EvaluateResult::kl)
                .add("same_top_token", &EvaluateResult::same_top_token)
                .add("against_perplexity", &EvaluateResult::against_perplexity)
                .add("windows", &EvaluateResult::windows)
                .add("window", &EvaluateResult::window)
                .add("tokens", &EvaluateResult::tokens)
                .add("conversations", &EvaluateResult::conversations)
                .add("text_sha256", &EvaluateResult::text_sha256)
                .add("seconds", &EvaluateResult::seconds),
            perplexity_summary);
}

const bool kPerplexityVerb = register_perplexity();

bool register_choices() {
  using O = ChoiceOptions;
  using enum verbs::Need;
  return verbs::VerbTable<O>({.name = "eval",
                              .function = "evaluate_choices",
                              .summary = "Measure its accuracy on multiple-choice questions"})
      .model()
      .field(&O::choices,
             {"choices", "--choices", "FILE", "Multiple-choice questions in JSON Lines or Parquet", kRequired})
      .field(&O::ignore_fields, {"ignore_fields", "--ignore-field", "NAME", "Leave out this field of the records"})
      .field(kDtype, kRequireFloat32)
      .reading(&O::reading, {"encoding"})
      .device()
      .runs(evaluate_choices,
            verbs::ResultFields<ChoiceResult>()
                .add("accuracy", &ChoiceResult::accuracy)
                .add("normalized_accuracy", &ChoiceResult::normalized_accuracy)
                .add("standard_error", &ChoiceResult::standard_error)
                .add("log_likelihoods", &ChoiceResult::log_likelihoods)
                .add("seconds", &ChoiceResult::seconds)
                .add("questions", [](const ChoiceResult& r) { return r.log_likelihoods.size(); }),
            choices_summary);
}

const bool kChoicesVerb = register_choices();

}  // namespace
}  // namespace palmette::language

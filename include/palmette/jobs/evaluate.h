#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "palmette/core/events.h"
#include "palmette/core/reading.h"

namespace palmette {

/// The options of evaluate(). The fields mean what the flags of `palmette eval` do.
struct EvaluateOptions {
  std::string model;  ///< A folder or a hub name.
  std::filesystem::path text;
  std::string text_field;
  std::optional<int64_t> window;
  std::optional<int64_t> windows;
  std::string device = "cpu";
  ReadOptions reading;
  std::string chat_template;  ///< This and the next are for a file of conversations.
  std::vector<std::string> ignore_fields;
  std::string against;  ///< Another model with the same tokens, to compare with.
};

struct EvaluateResult {
  double perplexity = 0;
  int64_t windows = 0;
  int64_t window = 0;
  std::string text_sha256;
  double seconds = 0;
  int64_t tokens = 0;         ///< Those that were scored.
  int64_t conversations = 0;  ///< If there are any, each is a window, and `window` is the longest.
  /// With `against`: the mean KL divergence from that model's predictions, the share of tokens for which both find the
  /// same one likeliest, and that model's perplexity.
  std::optional<double> kl, same_top_token, against_perplexity;
};

/// A language model's perplexity on a text, or on the answers of conversations, in float32. Throws InputError or
/// RunError.
EvaluateResult evaluate(const EvaluateOptions& options, const EventSink& sink = {});

/// The options of evaluate_choices().
struct ChoiceOptions {
  std::string model;
  std::filesystem::path choices;  ///< The file of questions.
  std::string device = "cpu";
  std::vector<std::string> ignore_fields;  ///< The fields of the questions to leave out.
  ReadOptions reading;
};

struct ChoiceResult {
  double accuracy = 0;
  double normalized_accuracy = 0;  ///< With each choice's log-likelihood divided by its length in characters.
  double standard_error = 0;       ///< Of `accuracy`.
  std::vector<std::vector<double>> log_likelihoods;  ///< For each question, of each choice.
  double seconds = 0;
};

/// How often the model finds the right choice the likeliest. Throws InputError or RunError.
ChoiceResult evaluate_choices(const ChoiceOptions& options, const EventSink& sink = {});

}  // namespace palmette

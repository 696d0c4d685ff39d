#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "palmette/core/events.h"
#include "palmette/core/reading.h"

namespace palmette {

/// One prompt and the text generated after it.
struct Completion {
  std::string prompt;
  int64_t prompt_tokens = 0;
  std::string text;          ///< What follows the prompt, without special tokens and up to any stop.
  std::vector<int64_t> ids;  ///< The new tokens, with the one that stopped them.
  std::string stop_reason;   ///< "length", "context", "token" or "text".
  std::vector<int64_t> prompt_ids;
};

/// The options of generate(). The fields mean what the flags of `palmette generate` do.
struct GenerateOptions {
  std::string model;                 ///< A folder, packed or not, or a hub name.
  std::vector<std::string> prompts;  ///< Give these, or a file of them.
  std::filesystem::path prompt_file;
  std::string text_field;
  std::optional<int64_t> tokens;
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  std::optional<uint64_t> seed;
  std::vector<std::string> stop;
  std::vector<int64_t> stop_tokens;
  bool ignore_eos = false;
  std::optional<int64_t> batch;
  std::string device = "cpu";
  /// Gets each completion once it and those before it are done.
  std::function<void(const Completion&)> on_completion;
  bool chat = false;
  std::vector<std::filesystem::path> images;  ///< Every prompt has them all.
  std::optional<double> prefix_memory;
  std::string prefix_policy;
  ReadOptions reading;
  /// A conversation to answer, in place of prompts: a JSON file, or the JSON itself.
  std::string messages;
  std::optional<std::string> system;
  std::string chat_template;
  std::optional<double> repetition_penalty;
  bool model_defaults = false;
};

struct GenerateResult {
  std::vector<Completion> completions;  ///< In the order of the prompts.
  double tokens_per_second = 0;         ///< Of decoding, over all the prompts together.
  double prompt_tokens_per_second = 0;
  double seconds = 0;
  int64_t reused_tokens = 0;  ///< Of prompts, taken from an earlier one that starts alike.
};

/// Continues prompts, computing in float32. For a single prompt the sink gets the text as it is written, in events of
/// the kind kText. Throws InputError or RunError.
GenerateResult generate(const GenerateOptions& options, const EventSink& sink = {});

}  // namespace palmette

#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "palmette/core/events.h"

namespace palmette {

/// The fields mean what the flags of `palmette eval` do.
struct EvaluateOptions {
  std::string model;  ///< A folder or a hub name.
  std::filesystem::path text;
  std::string text_field;
  std::optional<int64_t> window;
  std::optional<int64_t> windows;
  std::string device = "cpu";
};

struct EvaluateResult {
  double perplexity = 0;
  int64_t windows = 0;
  int64_t window = 0;
  std::string text_sha256;
  double seconds = 0;
};

/// A language model's perplexity on a text, in float32. Throws InputError or RunError.
EvaluateResult evaluate(const EvaluateOptions& options, const EventSink& sink = {});

}  // namespace palmette

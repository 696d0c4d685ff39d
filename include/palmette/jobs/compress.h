#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "palmette/core/events.h"
#include "palmette/core/methods.h"
#include "palmette/core/reading.h"

namespace palmette {

/// The options of compress_model(). The fields mean what the flags of `palmette compress` do.
struct CompressOptions {
  std::string model;             ///< A folder or a hub name.
  std::filesystem::path output;  ///< A folder, or a file that ends in .gguf.
  std::string size;              ///< Such as "90MB". Give exactly one of these four.
  std::optional<double> bits;
  std::optional<double> max_kl;
  std::string type;
  std::string format;
  std::string method;
  std::optional<bool> recover;
  std::optional<double> sparsity;
  std::string pattern;
  Settings settings;
  std::filesystem::path calibration;  ///< If empty, the model writes its own text.
  std::string text_field;
  int64_t samples = 32;
  std::optional<int64_t> held_out;
  std::optional<int64_t> window;
  std::filesystem::path eval;
  std::optional<int64_t> eval_windows;
  std::optional<double> memory;  ///< Gigabytes.
  uint64_t seed = 0;
  std::string device = "cpu";
  bool force = false;
  std::vector<std::string> ignore_fields;
  ReadOptions reading;
  std::string chat_template;
};

struct CompressResult {
  int64_t bytes = 0;  ///< Of the file that holds the weights.
  double bits_per_weight = 0;
  double kl = 0;       ///< From the dense model, on text that was not fitted.
  bool passed = true;  ///< False if the model is badly damaged.
  std::string verdict;
  std::string record;  ///< The JSON that the command prints.
};

/// Compresses a language model to a budget, going on from an earlier run with the same options if one was stopped.
/// Throws InputError or RunError.
CompressResult compress_model(const CompressOptions& options, const EventSink& sink = {});

}  // namespace palmette

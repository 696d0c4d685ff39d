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

/// The options of prune_model(). The fields mean what the flags of `palmette prune` do.
struct PruneOptions {
  std::string model;  ///< A folder or a hub name.
  std::filesystem::path output;
  std::optional<double> sparsity;
  std::string pattern;
  std::string method;           ///< If empty, the best for the pattern.
  std::optional<bool> recover;  ///< If unset, on for methods that change the weights.
  std::string allocation = "uniform";
  std::vector<std::string> include;
  std::vector<std::string> skip;
  Settings settings;
  std::filesystem::path calibration;  ///< If empty, the model writes its own text.
  std::string text_field;
  int64_t samples = 64;
  std::optional<int64_t> held_out;
  std::optional<int64_t> window;
  std::filesystem::path eval;
  std::optional<int64_t> eval_windows;
  std::optional<double> memory;  ///< Gigabytes.
  uint64_t seed = 0;
  std::string device = "cpu";
  bool force = false;
  bool pack = false;
  std::string weights;                     ///< As in PackOptions.
  std::vector<std::string> ignore_fields;  ///< Of conversations in `calibration`.
  ReadOptions reading;
  std::string chat_template;  ///< For those conversations, in place of the model's own.
};

struct PruneResult {
  double sparsity = 0;  ///< Of the layers that were pruned.
  double dense_perplexity = 0;
  double perplexity = 0;
  double seconds = 0;
  bool passed = true;   ///< False if the model is badly damaged.
  std::string verdict;  ///< What pruning has cost, in words.
  std::string record;   ///< The JSON that is saved as palmette.json.
};

/// Prunes a language model into a new folder, going on from an earlier run with the same options if one was stopped.
/// Throws InputError or RunError.
PruneResult prune_model(const PruneOptions& options, const EventSink& sink = {});

}  // namespace palmette

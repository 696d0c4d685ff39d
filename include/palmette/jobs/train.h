#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "palmette/core/events.h"
#include "palmette/core/methods.h"

namespace palmette {

/// The options of train(). The fields mean what the flags of `palmette train` do.
struct TrainOptions {
  std::filesystem::path config;  ///< A TOML file. If empty, `settings` is the whole config.
  std::filesystem::path output;
  Settings settings;  ///< {{"train.steps", "500"}}
  std::optional<uint64_t> seed;
  std::string device = "cpu";
  bool resume = false;
  bool force = false;
  /// Scores an answer in the task "vlm", given the sample's record as JSON. One thread calls it at a time.
  std::function<double(const std::string& answer, const std::string& record)> reward;
  bool deterministic = false;  ///< On a GPU, take only the algorithms that give the same bits every time.
};

/// The rule that the parameters of one role follow.
struct OptimizerRoute {
  std::string role;
  std::string rule;
  double lr = 0;
  int64_t tensors = 0;
  int64_t weights = 0;
  int64_t state_bytes = 0;
};

struct TrainResult {
  int64_t step = 0;
  int64_t tokens = 0;
  double loss = 0;  ///< The last that was logged.
  double validation_loss = 0;
  std::optional<double> error;            ///< Relative, in the L2 norm, if the task knows its solution.
  std::optional<double> accuracy;         ///< Of a classifier, or of answers under a reward.
  std::map<std::string, double> metrics;  ///< The latest value of each that metrics.jsonl has.
  std::string stop_reason;   ///< The key of [train] that was reached, such as "steps"; "stalled"; or "solved".
  double seconds = 0;        ///< Of this call.
  double train_seconds = 0;  ///< Of all the run's steps, without validation and checkpoints.
  double tokens_per_second = 0;
  int64_t parameters = 0;
  int64_t bytes_sent = 0;  ///< To other ranks.
  std::vector<OptimizerRoute> routes;
  std::filesystem::path report;
  int64_t best_step = 0;  ///< Where the validation loss was lowest.
  double best_validation_loss = 0;
  std::filesystem::path best_model;  ///< The folder of that model: the run's own, or "best" in it.
  std::string unit = "tokens";  ///< What `tokens` and `tokens_per_second` count: "pairs" for dpo, "prompts" for grpo.
  std::string task;             ///< Its task.kind.
  std::optional<bool> solved;   ///< For a PDE: whether error_estimate is within task.accuracy.
  std::optional<double> error_estimate;  ///< Relative, in the L2 norm, and made without knowing the solution.
  std::string verdict;                   ///< Both in words, with the reason if it is not solved.
};

/// Trains a model into a run folder. Throws InputError, or RunError if the run diverges or cannot be saved.
TrainResult train(const TrainOptions& options, const EventSink& sink = {});

struct ReportOptions {
  std::vector<std::filesystem::path> runs;
  std::filesystem::path output;  ///< If empty, report.html: in the run's folder if there is one run.
  bool force = false;
};

/// Overlays runs, finished or not, in one HTML page that needs no network. Returns its path.
std::filesystem::path write_report(const ReportOptions& options);

}  // namespace palmette

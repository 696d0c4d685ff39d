// A run's settings: its TOML file, the overrides, and the [optimizer] and [train] sections.
#pragma once

#include <c10/core/ScalarType.h>

#include "core/file.h"
#include "core/registry.h"
#include "distributed/pipeline/mesh.h"
#include "distributed/sync/presets.h"
#include "io/json.h"
#include "palmette/jobs/train.h"
#include "palmette/optim/schedule.h"
#include "train/task/task_kinds.h"

namespace palmette::training {

/// The keys of [train] for a kind of task.
std::vector<OptionInfo> train_options(const TaskKind& kind);

/// The keys of [train] that mean nothing to a task with these traits, each with the reason.
std::map<std::string, std::string> idle_train_keys(const TaskTraits& traits);

/// The settings that a run was given: those of its TOML file, and the overrides.
class TrainConfig {
 public:
  explicit TrainConfig(const TrainOptions& options);

  [[nodiscard]] const Settings& settings() const { return settings_; }
  /// The file's folder for its own keys, and the working folder for overrides.
  [[nodiscard]] fs::path base_of(const std::string& key) const {
    return overridden_.contains(key) ? fs::path() : folder_;
  }
  /// Every value that might be a path, so that the output folder can be kept clear of them.
  [[nodiscard]] std::vector<fs::path> possible_inputs() const;

  /// The settings, with the paths of files that exist made absolute.
  [[nodiscard]] Settings portable_settings() const;

 private:
  Settings settings_;
  std::set<std::string> overridden_;
  fs::path file_;
  fs::path folder_;
};

/// [parallel], [optimizer], its [smoother] or [base], [sparse] and [train], checked, over the recipe's defaults.
struct TrainPlan {
  /// `earlier` holds a resumed run's values, which stand for whatever is not given.
  TrainPlan(const Settings& settings, const Settings& earlier, int ranks = 1);

  /// Whether the method is an update rule, which takes one gradient a step.
  [[nodiscard]] bool is_rule() const;
  /// The peak learning rate of the method or its inner one; 0 if neither has one.
  [[nodiscard]] double rate() const;
  [[nodiscard]] const Options& stepping() const { return inner ? *inner : optimizer; }
  [[nodiscard]] bool has_subdomains() const { return optimizer.values().contains("subdomains"); }
  /// The most replicas that share one set of shards; 0 for all.
  [[nodiscard]] int shard_ranks() const { return shard() > 0 ? static_cast<int>(parallel.integer("shard_ranks")) : 0; }
  [[nodiscard]] int64_t shard() const { return parallel.values().contains("shard") ? parallel.integer("shard") : 0; }
  /// Whether each rank holds all that one process would, and takes the same steps.
  [[nodiscard]] bool is_plain() const;
  /// Whether the model runs layer by layer, on a mesh or under a memory budget.
  [[nodiscard]] bool is_cut() const;
  /// The limits that train.memory sets, in bytes: none, one, or one for each stage of the pipeline.
  [[nodiscard]] std::vector<double> memory() const;
  [[nodiscard]] bool evaluates_averages() const {
    return stepping().values().contains("averaging") && stepping().real("averaging") > 0;
  }
  /// Returns the stage of ZeRO, or 0 without sharding.
  [[nodiscard]] bool parallel_flag(const char* key) const {
    return parallel.values().contains(key) && parallel.flag(key);
  }
  [[nodiscard]] distributed::SyncTraits sync_traits() const { return distributed::sync_traits(parallel); }
  [[nodiscard]] distributed::ScheduleTraits schedule_traits() const { return distributed::schedule_traits(cutting); }
  /// Refuses a run that cannot keep masks. `why` says what asks for them, and `remedy` ends the message.
  void require_masks_fit(std::string_view why, std::string_view remedy) const;
  [[nodiscard]] at::ScalarType product_type() const;
  [[nodiscard]] std::vector<Options> sections() const;

  const DomainTaskKind& kind;
  Options cutting;   ///< The keys of [parallel] that cut the model,
  Options parallel;  ///< and the rest.
  std::string optimizer_name;
  Settings defaults;  ///< The defaults of every section.
  Options optimizer;
  std::optional<Options> inner;  ///< The options of its smoother or base.
  Options sparse;
  Options train;
  RateSchedule schedule;
  std::string unit;        ///< What the loss is a mean over, such as tokens.
  bool own_steps = false;  ///< The task takes them itself, and needs no budget.
  double rate_scale = 1;   ///< From the linear scaling rule.

 private:
  void forbid_idle_keys() const;
  /// The keys that have cut the model, for a message.
  [[nodiscard]] const char* keys_that_cut() const {
    return distributed::cuts_model(cutting) ? "parallel.stages and parallel.tensor" : "train.memory";
  }
  void require_cut_fits() const;
  void require_sparse_fits() const;
};

}  // namespace palmette::training

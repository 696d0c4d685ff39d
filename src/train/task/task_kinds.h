// The registry of the kinds of task.
#pragma once

#include "train/task/task.h"

namespace palmette::training {

class Stepper;
class StoredModel;
struct Prediction;
struct Query;
struct StepperSetup;
struct TrainPlan;

/// A kind of task with the parts that need internal types, which only Palmette's own domains can give.
struct DomainTaskKind : TaskKind {
  bool is_default = false;               ///< A config without task.kind means this one.
  std::vector<std::string> tables;       ///< The keys of [task] that hold a table of names, such as `constants`.
  std::vector<std::string> file_tables;  ///< The tables whose values name files.
  std::string loss_name = "training loss";

  /// Refuses settings that its traits allow but that it cannot take.
  std::function<void(const TrainPlan&)> check;
  /// The stepper for a model that is cut into stages or slices. If this is empty, the model cannot be cut.
  std::function<std::unique_ptr<Stepper>(const StepperSetup&)> make_cut_stepper;
  /// Whether, with this config and these defaults, the task takes its own steps. It then ends by itself and picks its
  /// own best model, so it needs no budget.
  std::function<bool(const Settings& config, const Settings& defaults)> takes_own_steps;
  std::function<std::unique_ptr<Stepper>(const StepperSetup&)> make_own_stepper;
  /// Evaluates a stored model, for `palmette predict`.
  std::function<Prediction(const StoredModel&, const Query&)> predict;
  bool predicts_rows = false;  ///< It answers the rows of a table, whichever flag names that.

  std::vector<std::string> free_keys;  ///< They leave no trace in the state, so a resumed run may change them.
  Settings built_in_inputs;            ///< For a key that names files, the word that names none, such as "byte".
  /// Adds to a checkpoint's settings the keys that did not exist when its run began, with the values that let it go on
  /// as it began. Returns whether it lacked them.
  std::function<bool(io::Json& settings)> add_later_keys;
  std::string older_run_warning;  ///< Shown if such a run cannot be resumed.
};

/// Called from the initialiser of a constant in the file KIND_task.cpp of the task's domain. Returns true.
bool register_task(const DomainTaskKind& kind);

const std::map<std::string, DomainTaskKind>& domain_task_kinds();
/// The kind that task.kind names, in `settings` or else in `earlier`. Any other name is refused.
const DomainTaskKind& kind_of(const Settings& settings, const Settings& earlier = {});
/// The kind of a stored run. One that this program lacks has no traits or metrics of its own.
const DomainTaskKind& stored_kind(const Settings& settings);

/// What the loss of a run with these settings is a mean over.
std::string unit_of(const TaskKind& kind, const Settings& config);
/// Whether the key names inputs in any kind of task.
bool names_files(const std::string& key);

std::unique_ptr<Task> make_task(const TaskSetup& setup);

}  // namespace palmette::training

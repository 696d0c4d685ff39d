// Tasks: what `train` trains. A program adds its own kind with register_task, and then names it as task.kind.
#pragma once

#include <filesystem>

#include "palmette/core/events.h"
#include "palmette/core/options.h"
#include "palmette/train/objective.h"

namespace palmette {

/// Scores an answer, given the sample's record as JSON.
using RewardFunction = std::function<double(const std::string& answer, const std::string& record)>;

/// What a task is made from.
struct TaskSetup {
  Settings settings;  ///< The whole config, by "section.key".
  Settings defaults;  ///< For the keys that it leaves out.
  /// The folder that a key's relative paths start from.
  std::function<std::filesystem::path(const std::string& key)> base_of;
  std::filesystem::path scratch;      ///< A folder for prepared data, which a resumed run finds again.
  bool resumes = false;               ///< A checkpoint will replace the first weights.
  Settings resumed_settings;          ///< The config of that checkpoint,
  Settings resumed_hashes;            ///< and what Task::hashes gave then.
  std::filesystem::path model_notes;  ///< Where that run called Task::write_notes.
  at::Device device = at::kCPU;
  at::ScalarType product_type = at::kFloat;  ///< From train.dtype.
  bool recompute = false;
  int64_t batch = 0;  ///< 0 for all the samples.
  uint64_t seed = 0;
  EventSink sink;
  bool cut = false;  ///< The model is built in parts elsewhere, so the parameters are only shapes.
  bool sharded = false;
  RewardFunction reward;
  int64_t micro_batch = 0;  ///< The value of train.micro_batch, if it was given.

  /// The value of a key of any section, or empty.
  [[nodiscard]] std::string value_of(const std::string& key) const;
};

/// Whether a finished run has solved its problem.
struct Verdict {
  bool solved = false;
  double error_estimate = 0;  ///< Relative, and made without knowing the solution.
  std::string text;           ///< The verdict in a sentence or two, with the reason if it is not solved.
  Metrics metrics;            ///< These are added to the run's, and replace those of the same name.
};

/// A model, its data and their loss.
class Task : public Objective {
 public:
  /// The task's sections of the config, with the defaults that it chose.
  [[nodiscard]] virtual std::vector<Options> sections() const = 0;
  /// A hash of the files' contents, for each key that names files.
  [[nodiscard]] virtual Settings hashes() const = 0;
  /// The files that its records name, such as images. The config's keys do not show these inputs.
  [[nodiscard]] virtual std::vector<std::filesystem::path> named_files() const { return {}; }
  /// The samples after which all have been drawn once, for a task that has the trait `epochs`.
  [[nodiscard]] virtual int64_t samples_in_epoch() const { return 0; }
  /// Whether any of the hidden matrices that it began with is pruned.
  [[nodiscard]] virtual bool starts_pruned() const;
  /// Called once training has ended, before the model is written. `heartbeat` is called now and then, and may throw.
  [[nodiscard]] virtual std::optional<Verdict> judge(const std::function<void()>& /*heartbeat*/) { return {}; }
  /// Writes the trained model. `for_report` adds the pictures or answers that a run's page shows.
  virtual void write_model(const std::filesystem::path& folder, bool for_report) const = 0;
  /// Writes all of the model but its weights, so that a resumed run does not need the source again.
  virtual void write_notes(const std::filesystem::path& /*folder*/) const {}
};

/// The base of a task whose loss autograd differentiates. A subclass calls set_model in its constructor, and defines
/// `loss` and `validate`. The model is written to model.safetensors.
class AutogradTask : public Task, public RecordedLoss {
 public:
  [[nodiscard]] const std::vector<Parameter>& parameters() const final { return parameters_; }
  [[nodiscard]] NamedState buffers() const final { return buffers_; }
  [[nodiscard]] RecordedLoss* recorded_loss() final { return this; }
  [[nodiscard]] std::vector<Options> sections() const final { return {task, model}; }
  [[nodiscard]] Settings hashes() const final { return hashes_; }
  void write_model(const std::filesystem::path& folder, bool for_report) const final;

  [[nodiscard]] int64_t terms(const Samples& samples) const override { return samples.count; }
  [[nodiscard]] int64_t usual_micro_batch() const override { return 256; }
  [[nodiscard]] bool concurrent() const override { return false; }

 protected:
  /// Checks [task] and [model] against what the kind declares, and seeds torch's generator with train.seed.
  explicit AutogradTask(const TaskSetup& setup);

  /// Names the tensors to train, and those that checkpoints keep besides.
  void set_model(std::vector<Parameter> parameters, NamedState buffers = {});
  /// The path of the file that a key such as "task.data" names. A resumed run then requires the same contents.
  [[nodiscard]] std::filesystem::path input_file(const std::string& key);

  const Options task, model;

 private:
  TaskSetup setup_;
  std::vector<Parameter> parameters_;
  NamedState buffers_;
  Settings hashes_;
};

/// What tasks of a kind can do. The keys of a config that ask for anything else are refused.
struct TaskTraits {
  bool autograd = true;     ///< Its loss is a RecordedLoss. Otherwise it is a FlatLoss.
  bool batches = true;      ///< A step takes train.batch samples. Otherwise it takes all.
  bool held_out = true;     ///< It has samples to hold out and to share among ranks. A grid has none.
  bool sparse = true;       ///< Its hidden matrices can be pruned while they train.
  bool solvers = true;      ///< It also takes the methods that evaluate the loss themselves, such as L-BFGS.
  bool error = false;       ///< Its validation gives "error", so that train.target_error applies.
  bool blocks = false;      ///< Its model has repeated blocks, which can be recomputed or multiplied in bfloat16.
  bool rewards = false;     ///< It takes a reward function.
  bool epochs = false;      ///< It goes through a list of samples, and gives samples_in_epoch.
  bool convex = false;      ///< Its loss is convex in a model without hidden layers.
  bool reseedable = false;  ///< The seed only orders its samples, so a resumed run may be given another.
};

/// How the summary and the report show one of a task's metrics.
struct MetricInfo {
  enum class Style : uint8_t {
    kNumber,   ///< Four digits.
    kSmall,    ///< Three digits, and a logarithmic axis, as for an error.
    kPercent,  ///< A share.
    kCount,    ///< A whole number, which is not charted.
    kPrecise   ///< Nine digits.
  };

  std::string name;   ///< One that ends in a dot stands for all that start so, each under the rest of its name.
  std::string title;  ///< Of its chart.
  std::string label;  ///< Of its line in the summary; empty for none.
  Style style = Style::kNumber;
  bool headline = false;  ///< It is a column of the report's table, and is also charted against time.
  std::string unit;       ///< Follows its value in the summary.
};

/// A kind of task's one declaration, which the config, the trainer, the report and the reference all read.
struct TaskKind {
  std::string name;
  std::string summary;
  std::function<std::unique_ptr<Task>(const TaskSetup&)> make;
  std::vector<OptionInfo> task_options;   ///< The keys of [task] besides `kind`. A file_option is an input.
  std::vector<OptionInfo> model_options;  ///< The keys of [model].
  TaskTraits traits;
  std::vector<MetricInfo> metrics;

  /// The optimizer for a config that names none. If this is empty, it is AdamW.
  std::function<std::string(const Settings& config)> optimizer;
  /// Values for the keys of any section that the config leaves out, such as {{"optimizer.lr", "0.01"}}.
  std::function<Settings(const Settings& config, const std::string& optimizer)> defaults;
  /// What the loss is a mean over, such as "tokens". If this is empty, it is "samples".
  std::function<std::string(const Settings& config)> unit;
  /// Returns the task's part of a run's report, as HTML. `of_run` ends each heading where several runs are shown, and
  /// is otherwise empty.
  std::function<std::string(const std::filesystem::path& run, const Settings& config, const std::string& of_run)>
      report;
};

/// Adds a kind of task to this process. Returns true, so that it can initialise a constant. Throws InputError if the
/// name is taken.
bool register_task(TaskKind kind);

/// Every kind of task, by name.
std::vector<TaskKind> task_kinds();

}  // namespace palmette

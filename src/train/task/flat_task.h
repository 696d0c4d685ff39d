// What the tasks on one vector of weights share: that vector, their files, and the model that they store.
#pragma once

#include "io/arrays/arrays.h"
#include "palmette/core/options.h"
#include "train/task/task_kinds.h"

namespace palmette::training {

inline constexpr const char* kModelFile = "model.safetensors";

/// A function of one or two coordinates, for the report.
struct Picture {
  std::string title;
  std::vector<std::string> axes;
  std::vector<double> ranges;  ///< The two ends of each axis in turn.
  at::Tensor values;           ///< With a dimension for each axis. NaN where there is nothing.
};

/// A run's model.safetensors.
class StoredModel {
 public:
  explicit StoredModel(const fs::path& run);

  /// Returns the model's kind of task, and refuses one that cannot predict.
  [[nodiscard]] const DomainTaskKind& kind() const;
  /// The stored run's [task], with every key as a text.
  [[nodiscard]] Options task() const;
  [[nodiscard]] Options model(const std::vector<OptionInfo>& declared) const;
  /// The names that a table of its points may have.
  [[nodiscard]] std::vector<std::string> column_names() const;
  /// What the task learnt of its data, such as the classes' names.
  [[nodiscard]] const io::Json& facts() const { return io::member(record_, "facts"); }
  [[nodiscard]] int version() const { return record_.at("model_version"); }
  [[nodiscard]] bool has(const std::string& name) const { return tensors_.contains(name); }
  [[nodiscard]] const at::Tensor& tensor(const std::string& name) const;
  /// Returns a hash of its tensors.
  [[nodiscard]] std::string hash() const;
  /// Fills the given tensors with the stored values.
  void restore(const NamedState& tensors) const;
  /// Returns the weights as one float64 vector.
  [[nodiscard]] at::Tensor weights(const Layout& layout) const;
  [[nodiscard]] std::vector<Picture> pictures() const;

 private:
  std::string origin_;
  io::Json record_;
  Settings settings_;
  NamedState tensors_;
};

/// What `palmette predict` asks. There are points, or a grid, or for a classifier only inputs.
struct Query {
  std::optional<io::Table> points;
  std::vector<int64_t> grid;
  std::map<std::string, double> at;  ///< Coordinates that are held.
  at::Tensor inputs;
  std::vector<std::string> formulas;
  at::Device device = at::kCPU;
};

/// The table that answers a Query.
struct Prediction {
  std::vector<std::string> names;
  at::Tensor values;                ///< float64 [rows, names]
  std::vector<std::string> labels;  ///< A classifier's choice for each row.
  int64_t coordinates = 0;          ///< The first so many columns.
  std::vector<int64_t> grid;        ///< The points along each, if they are a grid.
  std::string warning;
};

/// Refuses a prediction of so many numbers if the free memory cannot hold them and their file.
void require_prediction_memory(double numbers, const std::string& remedy);

/// A task whose weights are one vector, and whose loss is a Problem of that vector.
class FlatTask : public Task, public FlatLoss {
 public:
  [[nodiscard]] FlatLoss* flat_loss() final { return this; }
  [[nodiscard]] const std::vector<Parameter>& parameters() const final { return parameters_; }
  [[nodiscard]] std::vector<Options> sections() const final { return sections_; }
  [[nodiscard]] Settings hashes() const final { return hashes_; }
  void write_model(const fs::path& folder, bool for_report) const final;

 protected:
  explicit FlatTask(TaskSetup setup) : setup_(std::move(setup)) {}

  [[nodiscard]] virtual std::vector<Picture> pictures() const { return {}; }
  /// What the model's file holds besides pictures: by default the parameters and buffers_.
  [[nodiscard]] virtual NamedState stored_tensors() const;

  /// The file that a key of [task] names. Its hash is kept.
  io::ArrayFile open(const Options& task, const std::string& name, const io::TableKind& kind = {});
  void note_hash(const std::string& key, std::string hash) { hashes_[key] = std::move(hash); }
  void start(std::vector<Options> sections, const Layout& layout, const at::Tensor& first_weights);
  [[nodiscard]] at::TensorOptions like() const { return at::device(setup_.device).dtype(setup_.product_type); }
  /// Which of `size` items these samples are. Each epoch has its own order.
  [[nodiscard]] at::Tensor drawn(const Samples& samples, int64_t size) const;
  /// A seeded split into the indices to train on, and those to hold out.
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> split(int64_t size, double held_out) const;
  /// Splits the rows by task.validation_fraction. Equal rows count once, and are on the same side.
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> split(const at::Tensor& rows, const Options& task) const;

  TaskSetup setup_;
  at::Tensor weights_;
  NamedState buffers_;  ///< Stored beside the weights,
  io::Json facts_;      ///< as are these.
  int model_version_ = 1;

 private:
  std::vector<Options> sections_;
  std::vector<Parameter> parameters_;
  Settings hashes_;
};

/// What the kinds of flat task have in common: their traits, and the pictures of their stored model in the report.
DomainTaskKind flat_kind(std::string name, std::string summary);

}  // namespace palmette::training

// The task "regress": real targets from a table, reported beside a linear fit.
#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "core/device.h"
#include "core/progress.h"
#include "domains/tabular/regression_data.h"
#include "domains/tabular/squared_error_problem.h"
#include "ops/device.h"
#include "report/html.h"
#include "train/config/network_recipe.h"
#include "train/report/heat_map.h"

namespace palmette::tabular {
namespace {

constexpr int64_t kLeastRows = 5;

std::vector<OptionInfo> regress_options() {
  return training::concatenated(
      {{file_option("inputs", "A table with a sample in each row."),
        text_option("label_column", "The column to predict, by its name or its number from 1; or a list of them."),
        text_option("columns", "The features; by default all the others."),
        text_option("ignore_columns", "Columns to leave out."),
        flag_option("keep_ids", false, "Columns that identify or number the rows are features too."),
        choice_option("incomplete_rows", {"refuse", "drop"}, "What becomes of a row that lacks a feature."),
        file_option("validation_inputs", "A table of held-out samples. By default a share of the inputs is held out."),
        real_option("validation_fraction", 0.2, "The share to hold out.", 1e-9, 0.99), training::overlap_option(),
        real_option("early_stopping", 0.15,
                    "The share of the training rows that choose the step whose weights are kept; 0 keeps the last.", 0,
                    0.9)},
       io::Reading::keys(true)});
}

class RegressTask final : public training::FlatTask {
 public:
  explicit RegressTask(const TaskSetup& setup)
      : FlatTask(setup), task_(training::section("task", regress_options(), setup)) {
    RegressionReader reader(task_, setup.sink);
    const RegressionRows rows = hold_out(reader);
    const Options model = training::section("model", regressor_options(), setup);
    require_memory(40 * static_cast<double>(rows.inputs.numel()), at::kCPU, "the linear fit",
                   "Give fewer rows or columns.");
    regressor_ = std::make_unique<Regressor>(model, reader.facts(), rows.inputs, rows.targets, setup.seed);
    measure_linear_fit(rows);
    start({task_, model}, regressor_->network->layout(), regressor_->weights.clone());
    set_aside(rows);
    best_weights_ = weights_.clone();
    best_loss_ = stopping_loss();
    buffers_ = regressor_->state();
    facts_ = regressor_->facts;
    emit(setup.sink, Event::Kind::kNote,
         fmt::format("{} samples for training and {} for validation, to predict {:.200} from {}", rows.size(),
                     held_.size(), fmt::to_string(fmt::join(regressor_->facts.targets, ", ")),
                     counted(rows.inputs.size(1), "feature")));
  }

  [[nodiscard]] bool fixed() const override { return setup_.batch == 0 || setup_.batch >= size(); }

  [[nodiscard]] ProblemPtr problem(const Samples& samples) override {
    if (samples.count == 0 || samples.count >= size()) return whole_;
    const at::Tensor rows = drawn(samples, size());
    return problem_of(inputs_.index_select(0, rows), targets_.index_select(2, rows));
  }

  /// Keeps the weights that have done best so far on the rows that are set aside for that.
  void prepare(int64_t step, double /*spent*/) override {
    if (!stopping_ || step % check_every_ != 0) return;
    const at::Tensor loss = stopping_loss(), is_best = loss < best_loss_;
    best_loss_.copy_(loss.where(is_best, best_loss_));
    best_weights_.copy_(weights_.where(is_best, best_weights_));
  }

  [[nodiscard]] NamedState state() const override {
    return {{"best_weights", best_weights_}, {"best_loss", best_loss_}, {"chosen_weights", regressor_->weights}};
  }

  /// Measures the model that would be stored now: the present weights, unless earlier ones stop better.
  [[nodiscard]] Metrics validate(const std::function<void()>& heartbeat) const override {
    regressor_->weights.copy_(stopping_ && (stopping_loss() >= best_loss_).item<bool>() ? best_weights_ : weights_);
    const at::Tensor misses = misses_of_model(heartbeat);
    const double error = error_of(misses);
    Metrics all = {{"validation_loss", error * error}, {"error", error}, {"linear_error", linear_error_}};
    for (int64_t i = 0; const std::string& name : regressor_->facts.targets)
      all["rmse.RMS error of " + name] = misses.select(1, i++).square().mean().sqrt().item<double>();
    return all;
  }

 private:
  [[nodiscard]] int64_t size() const { return inputs_.size(0); }
  [[nodiscard]] at::Tensor stopping_loss() const {
    return stopping_ ? stopping_->unread_value(weights_) : weights_.new_zeros({}, at::kDouble);
  }

  [[nodiscard]] at::Tensor misses_of_model(const std::function<void()>& heartbeat) const {
    return regressor_->answers(regressor_->weights.to(like()), held_.inputs, heartbeat) - held_.targets;
  }

  /// The root mean square of the misses, each as a share of that of predicting the training rows' mean.
  [[nodiscard]] double error_of(const at::Tensor& misses) const {
    return (misses / deviations_).square().mean().sqrt().item<double>();
  }

  RegressionRows read(RegressionReader& reader, const std::string& key) {
    return reader.read(open(task_, key, sample_table_kind(task_)).table());
  }

  /// Returns the rows for training.
  RegressionRows hold_out(RegressionReader& reader) {
    RegressionRows all = read(reader, "inputs");
    require(all.size() >= kLeastRows, "task.inputs has {}, and a regression needs {}",
            counted(all.size(), "usable row"), kLeastRows);
    if (task_.text("validation_inputs").empty()) {
      const auto [kept, held] = split(all.inputs, task_);
      held_ = all.chosen(held);
      return all.chosen(kept);
    }
    task_.forbid("validation_fraction", "there is task.validation_inputs");
    held_ = read(reader, "validation_inputs");
    if (task_.flag("allow_overlap")) return all;
    return all.chosen(is_not_held_out(all.inputs, held_.inputs, setup_.sink).nonzero().flatten());
  }

  void measure_linear_fit(const RegressionRows& rows) {
    require(rows.size() >= 2, "one row is left for training. Lower task.validation_fraction.");
    const at::Tensor all = at::cat({rows.targets, held_.targets});
    for (int64_t i = 0; const std::string& name : regressor_->facts.targets) {
      const at::Tensor column = all.select(1, i++);
      require(!column.max().equal(column.min()),
              "the target {:.80} has one value in every row, so there is nothing to learn", name);
    }
    deviations_ = (held_.targets - rows.targets.mean(0)).square().mean(0).sqrt();
    deviations_ = at::where(deviations_ > 0, deviations_, all.std({0}, /*unbiased=*/false));
    linear_error_ = error_of(regressor_->linear(held_.inputs) - held_.targets);
    require(std::isfinite(linear_error_) && deviations_.isfinite().all().item<bool>(),
            "task.inputs has numbers whose squares are too large for float64. Scale them.");
  }

  [[nodiscard]] std::shared_ptr<const SquaredErrorProblem> problem_of(const at::Tensor& inputs,
                                                                      const at::Tensor& targets) const {
    return std::make_shared<SquaredErrorProblem>(regressor_->network, regressor_->network_inputs(inputs, like()),
                                                 ops::upload(targets, like()), [this] { return whole_; });
  }

  /// Parts the training rows into those that give gradients, and those that say when to stop.
  void set_aside(const RegressionRows& rows) {
    constexpr double kMostRows = 4096;
    const double share = std::min(task_.real("early_stopping"), kMostRows / static_cast<double>(rows.size()));
    RegressionRows fitted = rows;
    if (share > 0) {
      const auto [kept, aside] = split(rows.size(), share);
      const RegressionRows judges = rows.chosen(aside);
      stopping_ = problem_of(judges.inputs, regressor_->network_targets(judges.inputs, judges.targets));
      fitted = rows.chosen(kept);
      // The checks then cost about a tenth of what the steps do.
      if (setup_.batch > 0) check_every_ = 1 + 3 * judges.size() / setup_.batch;
    }
    inputs_ = fitted.inputs;
    targets_ = regressor_->network_targets(fitted.inputs, fitted.targets);
    whole_ = problem_of(inputs_, targets_);
  }

  /// The first target along each of the first features, with the others at their means.
  [[nodiscard]] std::vector<training::Picture> pictures() const override {
    constexpr int64_t kPoints = 101, kMostPictures = 12;
    const Regressor::Facts& facts = regressor_->facts;
    std::vector<training::Picture> all;
    for (int64_t i = 0; i < facts.features && std::ssize(all) < kMostPictures; ++i) {
      const double low = inputs_.select(1, i).min().item<double>(), high = inputs_.select(1, i).max().item<double>();
      if (low == high) continue;
      const at::Tensor rows = inputs_.mean(0).repeat({kPoints, 1});
      rows.select(1, i).copy_(at::linspace(low, high, kPoints, at::kDouble));
      const std::string name = facts.columns.empty() ? fmt::format("column {}", facts.places[i]) : facts.columns[i];
      all.push_back({facts.targets[0] + " by " + name,
                     {name},
                     {low, high},
                     regressor_->answers(regressor_->weights.to(like()), rows).select(1, 0)});
    }
    return all;
  }

  Options task_;
  RegressionRows held_;
  std::unique_ptr<Regressor> regressor_;
  at::Tensor inputs_, targets_;  // Of the rows that give gradients. The targets are the network's.
  at::Tensor deviations_;
  double linear_error_ = 0;
  std::shared_ptr<const SquaredErrorProblem> whole_, stopping_;
  int64_t check_every_ = 1;
  at::Tensor best_weights_, best_loss_;
};

training::Prediction predict_regress(const training::StoredModel& stored, const training::Query& query) {
  require(query.grid.empty() && query.at.empty() && query.formulas.empty() &&
              query.points.has_value() != query.inputs.defined(),
          "a regression takes a table as --points FILE, and nothing else");
  const Regressor regressor(stored);
  const Regressor::Facts& facts = regressor.facts;
  const at::Tensor rows = query.points ? facts.in(*query.points) : at::atleast_2d(query.inputs).to(at::kDouble);
  require(rows.dim() == 2 && rows.size(1) == facts.features, "a sample has {} numbers, and the model takes {}",
          rows[0].numel(), facts.features);
  training::require_prediction_memory(static_cast<double>(rows.size(0) * std::ssize(facts.targets)),
                                      "Give fewer rows at a time.");
  return {facts.targets, regressor.answers(regressor.weights.to(query.device), rows)};
}

std::string dependence_html(const fs::path& run, const Settings& /*config*/, const std::string& of_run) {
  if (!fs::exists(run / "model.safetensors")) return "";
  std::string figures;
  for (const training::Picture& picture : training::StoredModel(run).pictures()) figures += training::figure(picture);
  return report::panels("Predictions" + of_run,
                        "<p>Each chart varies one feature, and holds the others at their means.</p>", figures);
}

Settings regress_recipe(const Settings& config, const std::string& optimizer) {
  training::FlatRecipe recipe(config, optimizer);
  if (recipe.stepping.name == "sgd" || recipe.stepping.name == "soap")
    recipe.add(recipe.stepping.section, {{"lr", "0.01"}});
  recipe.add_for_network();
  if (recipe.is_second_order()) {  // A step costs the square of the weights.
    recipe.pace(200, 2);
    recipe.add("model", {{"width", "16"}});
  }
  recipe.pace(recipe.has_cycles() ? 300 : 3000, recipe.has_cycles() ? 4 : 20);
  if (recipe.takes_batches()) recipe.add("train", {{"batch", "128"}, {"dtype", "float32"}});
  recipe.add("model", {{"activation", "silu"}, {"width", "64"}, {"layers", "2"}});
  return recipe.finished();
}

training::DomainTaskKind regress_kind() {
  using enum MetricInfo::Style;
  training::DomainTaskKind kind =
      training::flat_kind("regress", "A model of real targets in a table, reported beside a linear fit.");
  kind.make = [](const TaskSetup& setup) { return std::make_unique<RegressTask>(setup); };
  kind.task_options = regress_options();
  kind.model_options = regressor_options();
  kind.metrics = {{"error", "Error", "error", kSmall, true, "of that of predicting the mean"},
                  {"linear_error", "Error of a linear fit", "error of a linear fit", kSmall, true},
                  {"rmse.", "", "", kNumber}};
  kind.optimizer = [](const Settings&) { return "soap"; };
  kind.loss_name = "the network's own loss";
  kind.defaults = regress_recipe;
  kind.report = dependence_html;
  kind.predict = predict_regress;
  kind.predicts_rows = true;
  return kind;
}

const bool kRegressRegistered = training::register_task(regress_kind());

}  // namespace
}  // namespace palmette::tabular

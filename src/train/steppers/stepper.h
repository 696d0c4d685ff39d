// The part of the training loop that depends on the kind of method.
#pragma once

#include "core/problem.h"
#include "distributed/sync/sync.h"
#include "train/config/train_config.h"
#include "train/steppers/batch_gradient.h"

namespace palmette::optim {
class GroupOptimizer;
}

namespace palmette::training {

/// Moves the weights, a step or a span of steps at a time. The composed gradient step is one. A solver, which evaluates
/// the loss itself, has another, and a domain may give one for a model that is cut into stages.
class Stepper {
 public:
  /// Where a step stands in the run.
  struct Pace {
    double spent;   ///< The share of the budget.
    double factor;  ///< The schedule's factor on the rates.
  };

  /// What the trainer asks of a step.
  struct Request {
    int64_t step;   ///< From 0.
    Samples batch;  ///< Of that step, on all ranks.
    int64_t most_steps;
    std::function<Pace(int64_t steps_later)> pace;
    /// Called only while the state is whole. It may throw, if there is one rank.
    std::function<void()> heartbeat;
    std::optional<Share> share;  ///< For a local solver: the samples that it is to take for all.

    [[nodiscard]] Samples batch_of(int64_t steps_later) const {
      return {batch.first + steps_later * batch.count, batch.count};
    }
  };

  /// What a step, or a span of steps, reports.
  struct Step {
    double gradient_norm = 0;
    double loss = 0;     ///< Summed over this rank's terms,
    int64_t terms = 0;   ///< of which there are none if measure() must be asked.
    std::string ending;  ///< "tolerance", "stalled" or "solved", if there is no point in going on.
    int64_t steps = 1;
    std::string fault;  ///< The thing that is not finite.
    int64_t state_bytes = 0;
    at::Tensor unread;  ///< If defined, the loss and the gradient's norm are these two numbers on the device instead.
  };

  explicit Stepper(const std::vector<Parameter>& parameters);
  virtual ~Stepper() = default;

  /// Takes a step, or all those up to the ranks' next synchronisation point.
  Step checked_step(const Request& request);
  /// Returns the loss and its terms on the latest batch for the log, unless the steps gave them.
  [[nodiscard]] virtual Metrics measure(const Samples& /*batch*/) { return {}; }
  [[nodiscard]] virtual Metrics counters() const { return {}; }
  /// Returns the state, with the weights. It is live: a checkpoint is restored by writing to it.
  [[nodiscard]] virtual distributed::RankState state() = 0;
  /// A function that writes a checkpoint's values to a live state.
  using Fill = std::function<void(const distributed::RankState&)>;
  virtual void restore(const Fill& fill) { fill(state()); }
  /// The samples that it wants in its next step; 0 for train.batch.
  [[nodiscard]] virtual int64_t batch() const { return 0; }
  /// False while it has work left that must be done before the run ends.
  [[nodiscard]] virtual bool may_stop() const { return true; }
  /// Calls `use` while the parameters hold the values to evaluate, such as the optimizer's averages.
  virtual void with_final_weights(const std::function<void()>& use) { with_swapped(averages(), use); }
  [[nodiscard]] virtual std::vector<OptimizerRoute> routes() = 0;

  // A stepper that holds the model in parts does these itself, on all ranks together.
  [[nodiscard]] virtual Metrics validate(const Objective& objective, const std::function<void()>& heartbeat) {
    return objective.validate(heartbeat);
  }
  virtual void write_parts(const fs::path& /*folder*/) {}
  /// What it has chosen by measurement, which a resumed run is given again.
  [[nodiscard]] virtual io::Json choices() const { return {}; }

 protected:
  virtual Step step(const Request& request) = 0;
  /// Returns what to evaluate in each parameter's place, or an undefined tensor. The list may be empty.
  [[nodiscard]] virtual std::vector<at::Tensor> averages() const = 0;

  void with_swapped(const std::vector<at::Tensor>& others, const std::function<void()>& use) const;
  [[nodiscard]] distributed::RankState with_weights(const NamedState& optimizer) const;

  const std::vector<Parameter>& parameters_;
  std::vector<at::Tensor> weights_;
};

/// What a stepper is made from.
struct StepperSetup {
  Objective& objective;
  const TrainPlan& plan;
  distributed::ProcessGroup& group;
  std::vector<std::shared_ptr<const Transfer>> transfers;
  EventSink sink;
  at::Device device = at::kCPU;
  io::Json resumed;     ///< The record of the checkpoint that will be restored, or null.
  bool sparse = false;  ///< The hidden matrices have masks.
};

/// The gradient step wherever there is a gradient to exchange or a recorded loss, and otherwise the solver's own step.
std::unique_ptr<Stepper> make_stepper(const StepperSetup& setup);

std::vector<at::Tensor> values_in(const std::vector<Parameter>& parameters);
/// The memory that the state, the weights and their gradients keep alive.
int64_t bytes_held(const distributed::RankState& state, std::initializer_list<distributed::Tensors> weights);
int64_t micro_batch_of(const RecordedLoss& loss, const TrainPlan& plan);
std::vector<OptimizerRoute> routes_of(const optim::GroupOptimizer& optimizer, const TrainPlan& plan);

/// Caches Problem::share, so that the same request gives the same pointer.
class LatestShare {
 public:
  const ProblemPtr& operator()(const ProblemPtr& whole, const Share& share, double gain);

 private:
  std::tuple<ProblemPtr, int64_t, int64_t, int64_t> asked_;
  ProblemPtr found_;
};

}  // namespace palmette::training

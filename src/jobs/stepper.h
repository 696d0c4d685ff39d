// The part of the training loop that depends on the kind of method.
#pragma once

#include "core/objective.h"
#include "jobs/train_config.h"

namespace palmette::jobs {

/// The message is the thing that is not finite.
struct NonFinite : RunError {
  using RunError::RunError;
};

class Stepper {
 public:
  struct Request {
    int64_t step;  ///< From 0.
    Samples batch;
    double spent;   ///< The share of the budget.
    double factor;  ///< Of the rates.
    /// Called only while the state is whole. It may throw.
    std::function<void()> heartbeat;
  };

  struct Step {
    double gradient_norm = 0;
    double loss = 0;     ///< Summed over the terms,
    int64_t terms = 0;   ///< of which there are none if measure() must be asked.
    std::string ending;  ///< "tolerance" or "stalled", if there is no point in going on.
  };

  virtual ~Stepper() = default;

  /// Throws NonFinite.
  virtual Step step(const Request& request) = 0;
  /// For the log: the loss and its terms on the latest batch, unless the steps gave it.
  [[nodiscard]] virtual Metrics measure(const Samples& /*batch*/) { return {}; }
  [[nodiscard]] virtual Metrics counters() const { return {}; }
  [[nodiscard]] virtual NamedState state() = 0;
  /// For each parameter what to evaluate in its place, or an undefined tensor. There may be none.
  [[nodiscard]] virtual std::vector<at::Tensor> averages() const = 0;
  [[nodiscard]] virtual std::vector<OptimizerRoute> routes() = 0;
};

/// An update rule on a recorded loss takes gradients tensor by tensor. Anything else works on one vector.
std::unique_ptr<Stepper> make_stepper(Objective& objective, const TrainPlan& plan,
                                      std::vector<std::shared_ptr<const Transfer>> transfers, const EventSink& sink);

}  // namespace palmette::jobs

// The approaches by which a search tries to solve a problem.
#pragma once

#include "domains/pde/search/fitted_fields.h"
#include "train/config/train_config.h"

namespace palmette::pde {

/// The multiplications of a whole search: about seven minutes on two cores.
constexpr double kWorkInAll = 1.6e13;

/// One try at a solution, which goes a step at a time.
class Attempt {
 public:
  virtual ~Attempt() = default;

  /// Returns false once it has ended.
  [[nodiscard]] virtual bool step() = 0;
  /// Whether `fields` holds a solution over the whole domain.
  [[nodiscard]] virtual bool has_solution() const = 0;
  /// The multiplications that it has taken.
  [[nodiscard]] virtual double work() const = 0;
  /// What it has found out about the problem, if it failed.
  [[nodiscard]] virtual std::string obstacle() const { return ""; }
  /// Whether it has found several solutions.
  [[nodiscard]] virtual bool has_rivals() const { return false; }

  std::shared_ptr<FittedFields> fields;
  std::string title;  ///< Such as "a network of 700 weights".
};

/// The ways to solve a problem, in the order in which they are tried.
enum Approach : uint8_t {
  kSmallSeries,
  kForwardFit,
  kLines,
  kSplines,
  kLargeSeries,
  kLateSplines,
  kNetwork,
  kWiderNetwork,
  kWidestNetwork,
  kAllApproaches
};

/// The task for an approach, before any work on it. `first` is that task as `setup` gives it.
std::shared_ptr<FittedFields> fields_for(Approach approach, const FittedFields& first, TaskSetup setup);

/// Makes an attempt by a series or a mesh, which needs nothing of the run's plan. See `make_attempt`.
std::unique_ptr<Attempt> make_classical_attempt(Approach approach, const std::shared_ptr<FittedFields>& fields,
                                                double work);

/// Makes an attempt, or null if the approach does not suit the problem or needs more than the `work` that is left. Each
/// is a function of these arguments alone, so it can be begun again.
std::unique_ptr<Attempt> make_attempt(Approach approach, const FittedFields& first, const TaskSetup& setup,
                                      const training::TrainPlan& plan, double work);

}  // namespace palmette::pde

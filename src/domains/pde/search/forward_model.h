// The map from values of the unknowns to what the problem's solution then leaves of each measurement.
#pragma once

#include <deque>

#include "domains/pde/search/attempts.h"
#include "domains/pde/search/scatter.h"

namespace palmette::pde {

/// Solves the problem with its unknowns as constants. Steps are in the logarithms of their sizes, so they keep each
/// sign. An unknown that starts at 0 moves in units of 1.
class ForwardModel {
 public:
  /// A forward solution, and what it leaves of each measurement. Those are NaN if it failed.
  struct Trial {
    at::Tensor unknowns, misses;
    std::shared_ptr<FittedFields> task;
  };

  /// `work` is the most for a mesh. A series is the first method to try if the solution `is_smooth`.
  ForwardModel(const FieldProblem& problem, TaskSetup setup, const at::Tensor& start, bool is_smooth, double work);

  /// Throws an InputError if the forward problem is not determined.
  void require_determined() const;
  /// Takes the next method that solves the problem at these values, and returns that solution. It fails if none does.
  Trial next_method(const at::Tensor& unknowns, double accuracy);
  Trial solved_at(const at::Tensor& unknowns);
  /// From now on a solution fails once it has taken this many times the work of the dearest so far.
  void limit_work(double factor) { most_work_ = factor * dearest_; }

  /// The Jacobian of the misses in units of `deviations`, by forward differences.
  at::Tensor rough_jacobian(const Trial& trial, const at::Tensor& deviations);
  /// That by central differences, and then the Jacobian of `fields_of`, with the unknowns along its last axis.
  std::pair<at::Tensor, at::Tensor> jacobians(const Trial& trial, const at::Tensor& deviations);
  /// Returns a better fit, a Levenberg-Marquardt step away. It fails if a few ever shorter steps find none.
  Trial improved(const Trial& trial, const at::Tensor& jacobian, const at::Tensor& deviations);

  /// The fields at points all over the domain: [fields, points].
  [[nodiscard]] at::Tensor fields_of(const Trial& trial) const;
  /// How fast the slowest measured field swings, in units of the fastest that its measurements can show: in time, or
  /// else along any axis. Each further unit holds an alias.
  [[nodiscard]] double nyquist_ratio(const Trial& trial) const;
  /// How much each unknown changes in a step of 1.
  [[nodiscard]] at::Tensor units(const at::Tensor& unknowns) const;
  /// The length of the step between each pair of values. It is infinite between opposite signs.
  [[nodiscard]] at::Tensor distances(const at::Tensor& from, const at::Tensor& to) const;

  [[nodiscard]] const at::Tensor& start() const { return start_; }
  [[nodiscard]] double error() const { return error_; }  ///< Relative, of the first solution.
  [[nodiscard]] double work() const { return work_; }
  [[nodiscard]] int64_t solutions() const { return solutions_; }

  static constexpr double kLeastSingular = 1e-5;  ///< As a share of a Jacobian's largest. The differences hide less.

  Scatter scatter;

 private:
  [[nodiscard]] TaskSetup setup_at(const at::Tensor& unknowns) const;
  [[nodiscard]] double difference() const;
  [[nodiscard]] at::Tensor moved(const at::Tensor& unknowns, const at::Tensor& step) const;

  FieldProblem problem_;
  TaskSetup setup_;
  at::Tensor start_;
  std::deque<Approach> untried_;
  Approach method_ = kSmallSeries;
  int levels_ = 0;
  int64_t solutions_ = 0;
  double mesh_work_, most_work_ = INFINITY, dearest_ = 0, work_ = 0, error_ = 0;
};

}  // namespace palmette::pde

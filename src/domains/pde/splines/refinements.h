// Solutions that are splines, and their error as ever finer ones show it.
#pragma once

#include "domains/pde/series/error_estimate.h"
#include "domains/pde/splines/spline.h"

namespace palmette::pde {

/// A spline for each field.
class SplineSolution final : public Expansion {
 public:
  static constexpr const char* kTensor = "spline";

  explicit SplineSolution(Spline fields) : spline(std::move(fields)) {}

  [[nodiscard]] Values at(const std::set<Symbol>& fitted, const at::Tensor& points) const override;
  [[nodiscard]] std::pair<std::string, at::Tensor> stored() const override { return {kTensor, spline.stored()}; }

  Spline spline;
};

/// How much work, in multiplications, a solver may spend on reaching an accuracy.
struct Allowance {
  double accuracy, work;
};

/// Solutions on meshes of which each is finer everywhere than the one before, and shares no points with it.
///
/// If the differences between them fall by a factor r, the last has the error d r / (1 - r), where d is its difference
/// from the one before (Richardson). The estimate is twice that, with r taken between 0.1 and 0.85. Where the problem
/// itself jumps, r is at least 0.5.
class Refinements {
 public:
  Refinements(const FieldProblem& problem, const Allowance& allowance);

  /// Adds a solution. `nodes` has, for each coordinate, the values at which the solver has read the problem. `doubt` is
  /// an error that refinement would not show.
  void add(Spline solution, const std::vector<std::vector<double>>& nodes, double doubt);
  /// Estimates the latest solution's error afresh, from the values that a finer mesh has `given` at some points.
  void check(const PointSet& finer, const std::vector<std::vector<double>>& nodes, double doubt);
  void spend(double work) { work_ += work; }
  [[nodiscard]] double work() const { return work_; }
  /// Whether the error is safely within the accuracy.
  [[nodiscard]] bool has_arrived() const { return levels_ >= 3 && estimate_.error <= allowance_.accuracy / 2; }
  /// How much more it is worth spending. Far beyond the accuracy that was asked for, that is only a few seconds' worth.
  [[nodiscard]] double work_left() const;

  [[nodiscard]] int levels() const { return levels_; }
  [[nodiscard]] const std::shared_ptr<const SplineSolution>& solution() const { return solution_; }
  [[nodiscard]] const ErrorEstimate& estimate() const { return estimate_; }
  /// The root mean square of each field, or its expected size if that is about zero.
  [[nodiscard]] const at::Tensor& sizes() const { return sizes_; }

 private:
  void settle(const at::Tensor& sizes_of_errors, const std::vector<std::vector<double>>& nodes, double doubt);

  const FieldProblem& problem_;
  Allowance allowance_;
  PointSet probes_;
  at::Tensor values_, sizes_;
  std::vector<at::Tensor> differences_;
  std::shared_ptr<const SplineSolution> solution_;
  ErrorEstimate estimate_;
  double least_rate_ = 0.1;
  int levels_ = 0;
  double work_ = 0;
};

/// A solver that goes through such meshes.
class MeshSolver {
 public:
  MeshSolver(const FieldProblem& problem, const Allowance& allowance) : levels(problem, allowance) {}
  virtual ~MeshSolver() = default;

  /// Does a part of the work on a mesh. Returns false once it has ended.
  [[nodiscard]] virtual bool advance() = 0;

  Refinements levels;
};

}  // namespace palmette::pde

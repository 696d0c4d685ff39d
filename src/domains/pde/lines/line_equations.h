// The method of lines: a problem of initial values on a box, as one ordinary equation for each node of a grid.
#pragma once

#include "domains/pde/equations/solution.h"
#include "domains/pde/formulas/fused.h"
#include "domains/pde/lines/stencil.h"

namespace palmette::pde {

/// A problem whose equations each give the highest derivative by time of one field.
struct Evolution {
  /// Returns nothing if the problem is not of this form, or its region is no box.
  static std::optional<Evolution> of(const FieldProblem& problem);

  std::vector<Symbol> state;
  Expressions rates, starts;  ///< For each part of the state.
  Expressions speeds;         ///< For each axis of space, a bound on the speed of a flow along it.
  /// Whether a jump moves at the right speed on a grid. Differences conserve only a flux that is at most quadratic.
  bool carries_jumps = true;
};

/// An Evolution on one grid. A state is float64 [parts, nodes...].
class LineEquations {
 public:
  LineEquations(const FieldProblem& problem, const Evolution& evolution, const std::vector<int64_t>& cells);

  /// Whether each condition on the boundary decides one field's value there.
  [[nodiscard]] bool is_closed() const { return closed_; }
  /// Whether each condition on the boundary holds at some node.
  [[nodiscard]] bool meets_every_condition() const { return met_.size() == problem_.equations.conditions().size(); }
  /// The Newton steps on faces that each rate takes.
  [[nodiscard]] int64_t closing_steps() const { return sweeps_ * std::ssize(closures_); }
  /// Each axis's nodes, with both ends.
  [[nodiscard]] const std::vector<std::vector<double>>& nodes() const { return nodes_; }
  [[nodiscard]] at::Tensor start() const;
  /// Makes the state meet the boundary's conditions, and writes its rate. `sizes` has that of each part.
  void rate(double time, const at::Tensor& state, const std::vector<double>& sizes, const at::Tensor& into);
  /// The nearest that any state since the last call has come to a jump, from 0 to 1.
  [[nodiscard]] double take_roughness() { return std::exchange(roughness_, 0); }

 private:
  /// A condition on one face of the box.
  struct Closure {
    int64_t axis;
    bool upper;
    int64_t field;
    at::Tensor mask;    ///< Where on the face it holds.
    Expression change;  ///< Newton's step on the field's value.
    Evaluator prepared;
  };

  void add_closures(int64_t axis, bool upper);
  void close(const at::Tensor& time, const at::Tensor& state) const;
  [[nodiscard]] int64_t part_of(const Symbol& s) const;
  [[nodiscard]] static at::Tensor face(const at::Tensor& x, int64_t axis, bool upper);

  const FieldProblem& problem_;
  const Evolution& evolution_;
  std::vector<std::vector<double>> nodes_;
  std::vector<at::Tensor> coordinates_;  // They broadcast to the grid.
  std::vector<int64_t> shape_;
  std::vector<std::vector<Stencil>> stencils_;  // By axis, and by order from 1.
  std::vector<Closure> closures_;
  Expressions formulas_;  // The rates, and then the speeds.
  Evaluator prepared_;
  FusedFormulas rates_;
  std::set<TermPtr> met_;
  int sweeps_ = 1;
  bool closed_ = true;
  double roughness_ = 0;
};

}  // namespace palmette::pde

// A solution in any of its forms, and the problem that it is to solve.
#pragma once

#include "domains/pde/equations/equations.h"
#include "domains/pde/equations/scales.h"

namespace palmette::pde {

/// The fields as functions of the coordinates, and the values of the unknowns.
class Solution {
 public:
  using Values = std::map<Symbol, at::Tensor>;

  virtual ~Solution() = default;

  /// Returns the values of fields, their derivatives and unknowns, each as float64 [points] on the CPU.
  [[nodiscard]] virtual Values at(const std::set<Symbol>& fitted, const at::Tensor& points) const = 0;
  /// Evaluates formulas, as [formulas, points].
  [[nodiscard]] at::Tensor values(const Expressions& formulas, const PointSet& set) const;
  /// The values of the unknowns.
  [[nodiscard]] at::Tensor unknowns(const Space& space) const;
};

/// A solution that is a sum of fixed functions, and is stored as one tensor.
class Expansion : public Solution {
 public:
  /// Returns that tensor's name, and a float64 vector.
  [[nodiscard]] virtual std::pair<std::string, at::Tensor> stored() const = 0;
};

/// A network with its weights.
class NetworkSolution final : public Solution {
 public:
  NetworkSolution(FieldNetwork network, at::Tensor weights)
      : network_(std::move(network)), weights_(std::move(weights)) {}

  [[nodiscard]] Values at(const std::set<Symbol>& fitted, const at::Tensor& points) const override;

 private:
  FieldNetwork network_;
  at::Tensor weights_;
};

/// Whether a field has more measurements than the few that only fix a value.
inline bool are_many(const Collocation::Site& measurements) { return measurements.set.size() > 3; }

/// All that a solution must satisfy.
struct FieldProblem {
  const Space& space;
  const Equations& equations;
  const Equations::Sites& measured;
  const Scales& scales;
  /// The standard deviation of the residuals at each site of `measured`, or 0 where it is not given.
  const std::vector<double>& noise;
  const Solution* start = nullptr;  ///< Where Newton's method begins, if not at constants.

  /// The fields and their derivatives by time that make up the state at one time. There are none unless the problem is
  /// one of initial values, which can be solved a window of time after another.
  [[nodiscard]] std::vector<Symbol> state() const;
  [[nodiscard]] bool has_noise() const {
    return std::ranges::any_of(measured, are_many) || std::ranges::any_of(noise, [](double own) { return own > 0; });
  }
  /// Whether there are more equations than fields. They may then contradict each other although their residuals average
  /// out.
  [[nodiscard]] bool has_spare_equations() const {
    return equations.interior()->residuals.size() > space.fields.size();
  }
  /// Whether a test or a sign depends on a field or an unknown.
  [[nodiscard]] bool jumps_with_fields() const;
  /// Whether every residual is affine in the fields and unknowns.
  [[nodiscard]] bool is_linear() const;
};

}  // namespace palmette::pde

#pragma once

#include "domains/pde/formulas/expression.h"
#include "ops/fields/pointwise.h"

namespace palmette::pde {

/// Formulas that are evaluated again and again on one grid, in float64 on the CPU. Their arithmetic takes one pass
/// through memory, and an Evaluator gives it all other parts.
class FusedFormulas {
 public:
  FusedFormulas() = default;
  /// `given` has the symbols that are not fitted. Their values broadcast to the `shape`.
  FusedFormulas(const Expressions& formulas, std::vector<int64_t> shape, const Evaluator::Lookup& given);

  /// Writes the formulas' values to [formulas, shape...]. `evaluator` has been prepared for them.
  void write(Evaluator& evaluator, const Evaluator::Lookup& fitted, const at::Tensor& into) const;

 private:
  size_t add(const Expression& e, std::unordered_map<Expression, size_t>& places);
  [[nodiscard]] at::Tensor whole(const at::Tensor& x) const;

  std::vector<int64_t> shape_;
  std::vector<ops::PointwiseStep> steps_;
  std::vector<size_t> results_;
  Expressions inputs_;
  std::vector<at::Tensor> given_;  // Of the inputs that never change.
};

}  // namespace palmette::pde

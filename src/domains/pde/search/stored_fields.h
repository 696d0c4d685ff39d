#pragma once

#include "domains/pde/equations/field_model.h"
#include "domains/pde/equations/solution.h"

namespace palmette::pde {

/// The solution in the model of a finished run of the task "pde".
class StoredFields {
 public:
  explicit StoredFields(training::StoredModel stored);

  [[nodiscard]] const Space& space() const { return space_; }
  /// Returns formulas of the fields as [formulas, points]. `order` is the highest of any derivative in them.
  [[nodiscard]] at::Tensor values(const Expressions& formulas, const PointSet& set, int order, at::Device device) const;
  /// Returns one derivative of every field, as float64 [points, fields], for points [points, coordinates].
  [[nodiscard]] at::Tensor derivatives(const at::Tensor& points, const std::vector<int>& orders) const;
  /// Whether any of those points lies outside the domain.
  [[nodiscard]] bool extrapolates(const at::Tensor& points) const;

 private:
  training::StoredModel stored_;
  Space space_;
  std::shared_ptr<const Expansion> expansion_;
};

training::Prediction predict_pde(const training::StoredModel& stored, const training::Query& query);

}  // namespace palmette::pde

// Making a network of fields over a space, and evaluating it.
#pragma once

#include "domains/pde/equations/collocation.h"
#include "domains/pde/shapes/space.h"
#include "train/task/flat_task.h"

namespace palmette::pde {

/// The keys of [model] for an operator.
std::vector<OptionInfo> operator_network_options();

/// Makes the network. It has a branch if there are `sensed` functions, which then set its inputs' scale.
FieldNetwork field_network(const Space& space, const Options& model, int order, const at::Tensor& sensed, uint64_t seed,
                           const at::TensorOptions& like);
NamedState buffers_of(const FieldNetwork& network);

/// Evaluates formulas of the fields, as [formulas, functions, points].
at::Tensor evaluate(const FieldNetwork& network, const at::Tensor& weights, const Expressions& formulas,
                    const PointSet& set, const Functions& functions);

/// Evaluates formulas of the fields of a stored network. `order` is the highest of any derivative.
at::Tensor evaluate(const Space& space, const training::StoredModel& stored, int order, at::Device device,
                    const Expressions& formulas, const PointSet& set, const Functions& functions);

/// The tables and meshes in a model's file, which must outlive the result.
Attachments stored_attachments(const training::StoredModel& stored);

/// A grid over one or two coordinates. Any other is held: time at its end, and space in its middle.
struct View {
  explicit View(const Space& space);

  /// Makes a picture of `values`, which has one for each point.
  [[nodiscard]] training::Picture picture(const std::string& title, const at::Tensor& values) const;

  PointSet set;
  std::vector<int64_t> axes;

 private:
  training::Picture blank_;  // Its values are 0 inside the region, and NaN outside.
};

/// The points that a query asks for, as the first columns of its answer.
training::Prediction points_of(const Space& space, const training::Query& query);

/// The fields, and the query's formulas. A grid's points outside the region get NaN. `evaluated` is told the highest
/// order of any derivative, and returns [formulas, functions, points].
training::Prediction predict_fields(
    const Space& space, const Functions& functions, const training::Query& query,
    const std::function<at::Tensor(const Expressions&, const PointSet&, int order)>& evaluated);

}  // namespace palmette::pde

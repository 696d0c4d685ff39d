#include "domains/pde/search/stored_fields.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "core/plain_tensors.h"
#include "domains/pde/search/with_unknowns.h"

namespace palmette::pde {
namespace {

Options task_of_a_pde(const training::StoredModel& stored) {
  require(stored.task().text("kind") == "pde", "that is a run of the task {}, and not of pde",
          stored.task().text("kind"));
  return stored.task();
}

}  // namespace

StoredFields::StoredFields(training::StoredModel stored)
    : stored_(std::move(stored)), space_(task_of_a_pde(stored_), {}, stored_attachments(stored_)) {
  for (const std::string& name : expansion_names()) {
    if (stored_.has(name)) expansion_ = stored_expansion(space_, name, stored_.tensor(name));
  }
}

at::Tensor StoredFields::values(const Expressions& formulas, const PointSet& set, int order, at::Device device) const {
  if (expansion_) return expansion_->values(formulas, set);
  return evaluate(space_, stored_, order, device, formulas, set, {}).select(1, 0);
}

at::Tensor StoredFields::derivatives(const at::Tensor& points, const std::vector<int>& orders) const {
  const PlainTensors plain;
  require(points.dim() == 2 && points.size(1) == space_.dimensions() && std::ssize(orders) == space_.dimensions(),
          "a point has the {} coordinates {}", space_.dimensions(), fmt::join(space_.scope.coordinates, ", "));
  Symbol s{Symbol::Kind::kField, 0};
  std::ranges::copy(orders, s.derivative.begin());
  const int order = ops::order_of(s.derivative);
  require(order <= ops::kMostOrder && std::ranges::min(orders) >= 0, "derivatives go up to order {}", ops::kMostOrder);
  Expressions formulas;
  for (; s.index < std::ssize(space_.fields); ++s.index) formulas.push_back(symbol(s));
  if (points.size(0) == 0) return at::empty({0, std::ssize(formulas)}, at::kDouble);
  return values(formulas, {points.detach().to(at::kCPU, at::kDouble).t().contiguous()}, order, at::kCPU).t();
}

bool StoredFields::extrapolates(const at::Tensor& points) const {
  return space_.geometry().is_beyond(points.detach().to(at::kCPU, at::kDouble).t()).any().item<bool>();
}

training::Prediction predict_pde(const training::StoredModel& stored, const training::Query& query) {
  require(!query.inputs.defined(), "--inputs is for operators and classifiers");
  const StoredFields fields(stored);
  return predict_fields(fields.space(), {}, query, [&](const Expressions& formulas, const PointSet& set, int order) {
    return fields.values(formulas, set, order, query.device).unsqueeze(1);
  });
}

}  // namespace palmette::pde

#include "train/steppers/sparse_layers.h"

#include <ATen/ATen.h>

#include "ops/sparse/sparse_pattern.h"

namespace palmette::training {

SparseLayers::SparseLayers(StepContext& context, const RunMasks& masks, SparseLoss* loss)
    : chosen(at::zeros({std::ssize(masks.numbers)}, at::kBool)),
      context_(context),
      masks_(masks),
      loss_(loss),
      places_(context.parameters.size()) {}

bool SparseLayers::is_compact(size_t parameter) const {
  return is_thin(parameter) && context_.optimizer->is_elementwise(parameter);
}

void SparseLayers::choose() {
  if (loss_ == nullptr) return;
  const bool allowed = context_.plan.sparse.flag("kernels") && !masks_.learns_thresholds();
  for (int64_t k = 0; k < chosen.numel(); ++k) {
    chosen[k].fill_(allowed && loss_->has_sparse_form(masks_.numbers[k]) &&
                    ops::trains_faster_sparse(masks_.masks()[k], context_.plan.product_type()));
  }
  if (context_.group.size() > 1) context_.group.broadcast({chosen});
  thin();
}

void SparseLayers::set_leaf(size_t parameter, const at::Tensor& leaf) {
  context_.leaves[parameter] = context_.trained[parameter] = leaf;
}

void SparseLayers::require_none_compact() const {
  const TrainPlan& plan = context_.plan;
  for (int64_t k = 0; k < chosen.numel(); ++k) {
    const Parameter& own = context_.parameters[masks_.numbers[k]];
    if (!chosen[k].item<bool>() || own.value.numel() == 0) continue;
    require(!optim::GroupOptimizer(plan.optimizer_name, plan.optimizer, optim::shapes_of({own})).is_elementwise(0),
            "cannot resume: the checkpoint holds only the kept entries of its sparse layers, which cannot be shared "
            "out. Go on without shards, stages, slices or train.memory.");
  }
}

void SparseLayers::thin() {
  if (loss_ == nullptr) return require_none_compact();
  for (int64_t k = 0; k < chosen.numel(); ++k) {
    if (!chosen[k].item<bool>()) continue;
    const size_t i = masks_.numbers[k];
    places_[i] = masks_.masks()[k].flatten().nonzero().flatten();
    const auto kept = [&](const at::Tensor& x) { return x.detach().take(places_[i]); };
    set_leaf(i, kept(matrix(i)).requires_grad_());
    loss_->keep_only(i, masks_.masks()[k], context_.leaves[i]);
    matrix(i).mutable_grad().reset();
    if (is_compact(i)) context_.optimizer->rebind(i, context_.leaves[i], kept);
  }
}

void SparseLayers::widen() {
  write_back();
  for (const size_t i : masks_.numbers) {
    if (!is_thin(i)) continue;
    if (is_compact(i)) context_.optimizer->rebind(i, matrix(i), [&](const at::Tensor& x) { return spread(i, x); });
    loss_->keep_only(i, {}, {});
    set_leaf(i, matrix(i));
    places_[i].reset();
  }
}

void SparseLayers::write_back() const {
  for (const size_t i : masks_.numbers) {
    if (is_compact(i)) matrix(i).detach().zero_().view({-1}).index_copy_(0, places_[i], context_.leaves[i].detach());
  }
}

void SparseLayers::read_entries() const {
  for (const size_t i : masks_.numbers) {
    if (is_thin(i) && !is_compact(i)) context_.leaves[i].detach().copy_(matrix(i).detach().take(places_[i]));
  }
}

at::Tensor SparseLayers::spread(size_t parameter, const at::Tensor& entries) const {
  return entries.new_zeros({matrix(parameter).numel()})
      .index_copy_(0, places_[parameter], entries)
      .view_as(matrix(parameter));
}

}  // namespace palmette::training

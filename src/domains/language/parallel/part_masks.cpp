#include "domains/language/parallel/part_masks.h"

#include <ATen/ATen.h>

#include "compress/gradual/sparsifier.h"

namespace palmette::language {
namespace {

std::vector<Parameter> with_absent(const CutSetup& setup, std::vector<Parameter> own) {
  for (Parameter p : setup.objective.parameters()) {
    p.value = at::empty({0, 0}, at::device(setup.device));
    if (std::ranges::count(own, p.name, &Parameter::name) == 0) own.push_back(p);
  }
  return own;
}

std::string key_of_mask(const Parameter& p) { return fmt::format("sparse/{}.mask", p.name); }

}  // namespace

PartMasks::PartMasks(const CutSetup& setup, const Placement& placement, const ModelPart& part,
                     distributed::ProcessGroup& replicas, distributed::Tensors& trained)
    : part_(part),
      parameters_(with_absent(setup, part.parameters)),
      context_{setup.plan, replicas, parameters_, training::values_in(parameters_), trained},
      constraint_(std::make_unique<training::Constraint>()) {
  if (!setup.sparse) return;
  setup.group.together([&] {
    if (!compress::is_gradual(setup.plan.sparse) || placement.slices->size() == 1) return;
    for (const auto& [spec, slice] : part.members)
      require(spec.role != Role::kHidden || !slice.whole(),
              "every slice holds all of '{}', so it cannot be pruned under parallel.tensor", spec.name);
  });
  if (distributed::ProcessGroup* holders = placement.replica.get(); holders->size() > 1)
    context_.holders = {holders->rank(), [holders](const at::Tensor& x) { return holders->all_gather(x); }};
  constraint_ = training::mask_constraint(setup, context_, nullptr, nullptr);
}

void PartMasks::begin(distributed::Sync& sync, std::vector<distributed::ParameterShard> shards,
                      optim::GroupOptimizer& optimizer) {
  std::tie(context_.sync, context_.shards, context_.optimizer) = std::tuple(&sync, std::move(shards), &optimizer);
  constraint_->begin();
}

void PartMasks::restore_shapes(const training::Stepper::Fill& fill) const {
  constraint_->restore_shapes([&](distributed::RankState shapes) {
    for (const Parameter& p : parameters_) shapes.erase(key_of_mask(p));  // Those come later, in pieces.
    fill(shapes);
  });
}

void PartMasks::add_state(distributed::RankState& all) const {
  distributed::RankState own;
  constraint_->add_state(own);
  for (size_t i = 0; i < parameters_.size(); ++i) {
    auto mask = own.extract(key_of_mask(parameters_[i]));
    if (mask.empty() || i >= part_.members.size()) continue;
    mask.mapped().among = &context_.group;
    hold_pieces(all, mask.key(), mask.mapped(), part_.members[i].slice);
  }
  all.merge(own);
}

}  // namespace palmette::language

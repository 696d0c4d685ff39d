#include "domains/language/parallel/sliced_optimizer.h"

#include <ATen/ATen.h>

#include "distributed/sync/shards.h"

namespace palmette::language {

using distributed::Tensors;

std::vector<double> whole_costs(const ModelPart& part, const std::string& name, const Options& options) {
  std::vector<Parameter> shapes;
  shapes.reserve(part.members.size());
  for (const auto& [spec, slice] : part.members)
    shapes.push_back({spec.name, at::empty(spec.shape, at::kMeta), spec.role});
  return optim::GroupOptimizer(name, options, shapes).costs();
}

SlicedOptimizer::SlicedOptimizer(const std::string& name, const Options& options, const ModelPart& part,
                                 std::vector<distributed::ParameterShard> parameter_shards)
    : part_(part), slices_(part.slices()) {
  const std::vector<double> all_costs = whole_costs(part, name, options);
  std::vector<Parameter> parameters, own;
  std::vector<double> costs;
  for (const distributed::ParameterShard& shard : parameter_shards) {
    parameters.push_back(shard.parameter);
    costs.push_back(part.members[shard.origin].slice.whole() ? 0 : all_costs[shard.origin]);
  }
  const std::vector<int> hosts = distributed::owners_of(parameters, costs, slices_.size());
  for (size_t i = 0; i < parameter_shards.size(); ++i) {
    Entry& entry = entries_.emplace_back(Entry{std::move(parameter_shards[i]), costs[i] > 0 ? hosts[i] : kEveryRank});
    if (entry.host != kEveryRank && entry.host != slices_.rank()) continue;
    entry.slot = own.size();
    at::Tensor& value = own.emplace_back(parameters[i]).value;
    if (entry.host != kEveryRank)
      value = entry.whole = at::zeros(part.members[entry.shard.origin].spec.shape, value.options());
  }
  optimizer_ = std::make_unique<optim::GroupOptimizer>(name, options, own);
}

Slice SlicedOptimizer::slice_on(const Entry& entry, int rank) const {
  return slice_of(part_.network().config(), part_.members[entry.shard.origin].spec, rank, slices_.size());
}

// The weight comes too, since a sync policy or a checkpoint may have changed it.
at::Tensor SlicedOptimizer::gather(const Entry& entry) {
  const at::Tensor& weight = entry.shard.parameter.value;
  const at::Tensor pair =
      at::stack({weight.detach(), weight.grad().defined() ? weight.grad() : at::zeros_like(weight)});
  Tensors to(slices_.size()), from;
  to[entry.host] = pair;
  for (int rank = 0; rank < slices_.size() && entry.slot; ++rank) {
    std::vector<int64_t> shape = slice_on(entry, rank).shape_of(entry.whole.sizes().vec());
    shape.insert(shape.begin(), 2);
    from.push_back(rank == slices_.rank() ? pair : at::empty(shape, pair.options()));
  }
  slices_.all_to_all(to, from);
  at::Tensor gradient = entry.slot ? at::empty_like(entry.whole) : at::Tensor();
  for (int rank = 0; rank < std::ssize(from); ++rank) {
    slice_on(entry, rank).paste(from[rank][0], entry.whole);
    slice_on(entry, rank).paste(from[rank][1], gradient);
  }
  return gradient;
}

void SlicedOptimizer::scatter(const Entry& entry) {
  const at::Tensor weight = entry.shard.parameter.value.detach();
  Tensors to, from(slices_.size());
  from[entry.host] = weight;
  for (int rank = 0; rank < slices_.size() && entry.slot; ++rank) to.push_back(slice_on(entry, rank).cut(entry.whole));
  slices_.all_to_all(to, from);
  if (entry.slot) weight.copy_(to[entry.host]);
}

std::string SlicedOptimizer::step(double factor) {
  Tensors gradients;
  for (const Entry& entry : entries_) {
    const at::Tensor gradient = entry.host == kEveryRank ? entry.shard.parameter.value.grad() : gather(entry);
    if (entry.slot) gradients.push_back(gradient);
  }
  std::string fault;
  try {
    optimizer_->step(gradients, factor);
  } catch (const optim::BadPreconditioner& error) {
    fault = error.what();  // The other slices still wait for theirs.
  }
  for (const Entry& entry : entries_) {
    if (entry.host != kEveryRank) scatter(entry);
  }
  return fault;
}

std::vector<NamedState> SlicedOptimizer::slots() {
  std::vector<NamedState> all;
  all.reserve(entries_.size());
  for (const Entry& entry : entries_) all.push_back(entry.slot ? optimizer_->state_of(*entry.slot) : NamedState());
  return all;
}

void SlicedOptimizer::hold(distributed::RankState& all, size_t shard, distributed::StateTensor like) {
  const Entry& entry = entries_[shard];
  if (!entry.slot) return;
  for (const auto& [key, tensor] : optimizer_->state_of(*entry.slot)) {
    like.tensor = tensor;
    like.first_row = tensor.dim() > 0 ? entry.shard.first_row : std::nullopt;
    hold_pieces(all, fmt::format("optimizer/{}.{}", entry.shard.parameter.name, key), like,
                entry.host == kEveryRank ? part_.members[entry.shard.origin].slice : Slice());
  }
}

}  // namespace palmette::language

#include "domains/language/parallel/sliced_optimizer.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <numeric>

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
  std::vector<Parameter> own;
  std::vector<double> costs, sizes;
  for (distributed::ParameterShard& shard : parameter_shards) {
    const auto& [spec, slice] = part.members[shard.origin];
    costs.push_back(slice.whole() ? 0 : all_costs[shard.origin]);
    sizes.push_back(costs.back() > 0 ? static_cast<double>(c10::multiply_integers(spec.shape)) : 0);
    entries_.push_back({std::move(shard)});
  }
  // About four groups, so that most messages can overlap; and few enough entries in each to bound the copies.
  const double capacity = std::min(std::reduce(sizes.begin(), sizes.end()) / (4 * slices_.size()), 0x1p24);
  groups_ = distributed::micro_groups(costs, sizes, capacity, slices_.size());
  for (const distributed::MicroGroup& group : groups_) {
    for (size_t i = 0; i < group.members.size(); ++i) entries_[group.members[i]].host = group.hosts[i];
  }
  for (Entry& entry : entries_) {
    if (entry.host != kEveryRank && entry.host != slices_.rank()) continue;
    entry.slot = slot_count_++;
    at::Tensor& value = own.emplace_back(entry.shard.parameter).value;
    if (entry.host != kEveryRank)
      value = entry.whole = at::zeros(part.members[entry.shard.origin].spec.shape, value.options());
  }
  optimizer_ = std::make_unique<optim::GroupOptimizer>(name, options, own);
}

Slice SlicedOptimizer::slice_on(const Entry& entry, int rank) const {
  return slice_of(part_.network().config(), part_.members[entry.shard.origin].spec, rank, slices_.size());
}

void SlicedOptimizer::exchange(const std::vector<Tensors>& to, const std::vector<Tensors>& from) {
  Tensors out(slices_.size()), in(slices_.size());
  for (int rank = 0; rank < slices_.size(); ++rank) {
    if (!to[rank].empty()) out[rank] = distributed::joined(to[rank]);
    if (from[rank].empty()) continue;
    int64_t size = 0;
    for (const at::Tensor& part : from[rank]) size += part.numel();
    in[rank] = rank == slices_.rank() ? out[rank] : from[rank][0].new_empty({size});
  }
  slices_.all_to_all(out, in);
  for (int rank = 0; rank < slices_.size(); ++rank) distributed::split_into(in[rank], from[rank]);
}

// The weight comes too, since a sync policy or a checkpoint may have changed it.
Tensors SlicedOptimizer::gather(const distributed::MicroGroup& group) {
  std::vector<Tensors> to(slices_.size()), from(slices_.size());
  std::vector<const Entry*> hosted;
  for (const size_t member : group.members) {
    const Entry& entry = entries_[member];
    const at::Tensor& weight = entry.shard.parameter.value;
    to[entry.host].push_back(weight.detach());
    to[entry.host].push_back(weight.grad().defined() ? weight.grad() : at::zeros_like(weight));
    if (!entry.slot) continue;
    hosted.push_back(&entry);
    for (int rank = 0; rank < slices_.size(); ++rank) {
      for (int part = 0; part < 2; ++part)
        from[rank].push_back(entry.whole.new_empty(slice_on(entry, rank).shape_of(entry.whole.sizes().vec())));
    }
  }
  exchange(to, from);
  Tensors gradients(slot_count_);
  for (size_t i = 0; const Entry* entry : hosted) {
    const at::Tensor& gradient = gradients[entry->slot.value_or(0)] = at::empty_like(entry->whole);
    for (int rank = 0; rank < slices_.size(); ++rank) {
      slice_on(*entry, rank).paste(from[rank][i], entry->whole);
      slice_on(*entry, rank).paste(from[rank][i + 1], gradient);
    }
    i += 2;
  }
  return gradients;
}

void SlicedOptimizer::scatter(const distributed::MicroGroup& group) {
  std::vector<Tensors> to(slices_.size()), from(slices_.size());
  for (const size_t member : group.members) {
    const Entry& entry = entries_[member];
    from[entry.host].push_back(entry.shard.parameter.value.detach());
    for (int rank = 0; rank < slices_.size() && entry.slot; ++rank)
      to[rank].push_back(slice_on(entry, rank).cut(entry.whole));
  }
  exchange(to, from);
}

std::string SlicedOptimizer::step(double factor) {
  std::string fault;
  const auto update = [&](const Tensors& gradients) {
    try {
      optimizer_->step(gradients, factor);
    } catch (const optim::BadPreconditioner& error) {
      fault = error.what();  // The other slices still wait for theirs.
    }
  };
  std::vector<Tensors> whole(groups_.size());
  std::vector<std::future<void>> arrivals, departures;
  const auto finish = c10::make_scope_exit([&] {  // After an error, no job may outlive what it writes to.
    for (const auto* jobs : {&arrivals, &departures}) {
      for (const std::future<void>& job : *jobs) {
        if (job.valid()) job.wait();
      }
    }
  });
  const auto fetch = [&](size_t i) {
    if (i < groups_.size()) arrivals.push_back(slices_.later([&, i] { whole[i] = gather(groups_[i]); }));
  };
  fetch(0);
  Tensors own(slot_count_);
  for (const Entry& entry : entries_) {
    if (entry.host == kEveryRank && entry.slot) own[*entry.slot] = entry.shard.parameter.value.grad();
  }
  update(own);
  for (size_t i = 0; i < groups_.size(); ++i) {
    fetch(i + 1);
    slices_.await([&] { arrivals[i].get(); });
    update(std::exchange(whole[i], {}));
    departures.push_back(slices_.later([this, i] { scatter(groups_[i]); }));
  }
  for (std::future<void>& job : departures) slices_.await([&] { job.get(); });
  return fault;
}

std::vector<NamedState> SlicedOptimizer::slots() {
  std::vector<NamedState> all;
  all.reserve(entries_.size());
  for (const Entry& entry : entries_)
    all.push_back(entry.slot ? optimizer_->exposed_state_of(*entry.slot) : NamedState());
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

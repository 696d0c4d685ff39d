#include "distributed/sync/shards.h"

#include <ATen/ATen.h>

#include "core/require.h"

namespace palmette::distributed {
namespace {

/// Saved tensors keep a storage alive, so its memory is taken away under them.
void resize_storage(const at::Tensor& x, size_t bytes) {
  const c10::DeviceGuard current(x.device());  // The allocator takes no device.
  const c10::Storage& storage = x.storage();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
  storage.set_nbytes(bytes);
}

}  // namespace

Shards::Shards(ProcessGroup& group, const std::vector<Parameter>& parameters, std::vector<int> owners, Buckets blocks)
    : group_(group),
      owners_(std::move(owners)),
      blocks_(std::move(blocks)),
      sharded_(parameters.size()),
      present_(blocks_.size(), true) {
  for (const Parameter& p : parameters) weights_.push_back(handles_.emplace_back(p.value).variable_data());
  for (std::vector<size_t>& block : blocks_) {
    std::erase_if(block, [&](size_t i) { return weights_[i].storage().nbytes() != weights_[i].nbytes(); });
    for (const size_t i : block) sharded_[i] = true;
  }
  for (size_t i = 0; i < parameters.size(); ++i) {
    Parameter own = parameters[i];
    if (sharded_[i] && !weights_[i].storage().resizable()) {  // Such as a mapped file.
      own.value.set_data(weights_[i].clone());
      weights_[i] = own.value.variable_data();
    }
    own.value = rows(own.value.detach(), i, group.rank());
    if (own.value.numel() == 0) continue;
    if (sharded_[i]) own.value = own.value.clone();
    const Share share{group.rank(), group.rank() + 1, group.size()};
    parameter_shards_.push_back(
        {own, i, owners_[i] == kByRows ? std::optional(share.of(weights_[i].size(0)).first) : std::nullopt});
  }
  make_whole(false);
}

Shards::~Shards() {
  if (prefetch_.valid()) prefetch_.wait();
}

at::Tensor Shards::rows(const at::Tensor& x, size_t parameter, int rank) const {
  if (owners_[parameter] != kByRows) return owners_[parameter] == rank ? x : x.new_empty({0});
  const auto [first, count] = Share{rank, rank + 1, group_.size()}.of(x.size(0));
  return x.narrow(0, first, count);
}

void Shards::reduce_scatter(const Tensors& tensors, const std::vector<size_t>& which) {
  Tensors parts, own;
  for (int rank = 0; rank < group_.size(); ++rank) {
    Tensors pieces;
    for (size_t i = 0; i < which.size(); ++i) pieces.push_back(rows(tensors[i], which[i], rank));
    parts.push_back(joined(pieces));
    if (rank == group_.rank()) own = pieces;
  }
  split_into(group_.reduce_scatter(parts), own);
}

void Shards::fetch(const std::vector<size_t>& which) {
  if (which.empty()) return;
  at::ScalarType type = weights_[which[0]].scalar_type();
  for (const size_t i : which) type = at::promote_types(type, weights_[i].scalar_type());
  std::vector<Tensors> pieces(group_.size());
  Tensors parts;
  for (int rank = 0; rank < group_.size(); ++rank) {
    int64_t size = 0;
    for (const size_t i : which) size += pieces[rank].emplace_back(rows(weights_[i], i, rank)).numel();
    parts.push_back(rank == group_.rank() ? joined(pieces[rank]).to(type) : weights_[which[0]].new_empty({size}, type));
  }
  group_.all_gather_into(parts);
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank != group_.rank()) split_into(parts[rank], pieces[rank]);
  }
}

void Shards::share_updates() {
  constexpr size_t kBundle = 4 << 20;  // Bounds the copies.
  make_whole(false);
  std::vector<size_t> which;
  size_t bytes = 0;
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (sharded_[i]) continue;
    which.push_back(i);
    bytes += weights_[i].nbytes();
    if (bytes < kBundle) continue;
    fetch(std::exchange(which, {}));
    bytes = 0;
  }
  fetch(which);
}

void Shards::await_prefetch() {
  if (prefetch_.valid()) group_.await([&] { prefetch_.get(); });
}

void Shards::release(size_t block) {
  if (!present_[block]) return;
  if (block == prefetched_) await_prefetch();
  for (const size_t i : blocks_[block]) {
    handles_[i].set_data(weights_[i].new_full({}, NAN).expand(weights_[i].sizes()));  // For whoever reads it meanwhile.
    resize_storage(weights_[i], 0);
  }
  present_[block] = false;
}

bool Shards::allocate(size_t block) {
  if (present_[block]) return false;
  for (const size_t i : blocks_[block]) {
    resize_storage(weights_[i], weights_[i].nbytes());
    handles_[i].set_data(weights_[i]);
  }
  for (const ParameterShard& own : parameter_shards_) {
    if (std::ranges::count(blocks_[block], own.origin) > 0)
      rows(weights_[own.origin], own.origin, group_.rank()).copy_(own.parameter.value.detach());
  }
  present_[block] = true;
  return true;
}

void Shards::restore(size_t block) {
  if (block == prefetched_) await_prefetch();
  if (allocate(block)) fetch(blocks_[block]);
}

void Shards::enter(size_t block, std::optional<size_t> next) {
  if (block >= blocks_.size()) return;
  for (size_t other = 0; other < blocks_.size(); ++other) {
    if (other != block && other != next) release(other);
  }
  restore(block);
  if (!next || !allocate(*next)) return;
  prefetched_ = *next;
  prefetch_ = group_.later([this, ahead = *next] { fetch(blocks_[ahead]); });
}

void Shards::make_whole(bool whole) {
  for (size_t block = 0; block < blocks_.size(); ++block) whole ? restore(block) : release(block);
}

}  // namespace palmette::distributed

// Which rank updates which rows of each parameter.
#pragma once

#include "distributed/sync/owners.h"
#include "distributed/sync/sync.h"

namespace palmette::distributed {

/// The parameters as ZeRO shards them: each rank's rows, and the collectives that keep the rest up to date.
class Shards {
 public:
  /// The parameters of `blocks` exist only as shards, except while their block is entered.
  Shards(ProcessGroup& group, const std::vector<Parameter>& parameters, std::vector<int> owners, Buckets blocks);
  Shards(const Shards&) = delete;
  Shards& operator=(const Shards&) = delete;
  ~Shards();

  [[nodiscard]] const std::vector<ParameterShard>& parameter_shards() const { return parameter_shards_; }
  [[nodiscard]] bool is_sharded(size_t parameter) const { return sharded_[parameter]; }
  /// A rank's rows of a tensor that has the shape of a parameter. There may be none.
  [[nodiscard]] at::Tensor rows(const at::Tensor& x, size_t parameter, int rank) const;

  /// Sums this rank's rows of each tensor over the ranks, in place.
  void reduce_scatter(const Tensors& tensors, const std::vector<size_t>& which);
  /// Fetches the other ranks' rows of the parameters that are always whole. Call it after an update.
  void share_updates();
  /// Fetches a block, starts to fetch the `next` beside it, and frees the others.
  void enter(size_t block, std::optional<size_t> next);
  void make_whole(bool whole);

 private:
  void fetch(const std::vector<size_t>& which);
  void release(size_t block);
  /// Gives the block its memory back, with this rank's rows. Returns false if it had that.
  bool allocate(size_t block);
  void restore(size_t block);
  void await_prefetch();

  ProcessGroup& group_;
  Tensors handles_;
  Tensors weights_;  // Writes to these do not count as changes for autograd.
  std::vector<int> owners_;
  std::vector<ParameterShard> parameter_shards_;
  Buckets blocks_;
  std::vector<bool> sharded_, present_;
  std::future<void> prefetch_;
  size_t prefetched_ = 0;  // The block that it fills.
};

}  // namespace palmette::distributed

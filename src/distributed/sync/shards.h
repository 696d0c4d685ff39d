// Which rank updates which rows of each parameter.
#pragma once

#include "distributed/sync/sync.h"

namespace palmette::distributed {

inline constexpr int kByRows = -1;

/// Returns each parameter's owner, or kByRows if every rank takes some rows. A parameter with a cost stays whole: the
/// costliest goes first, each to the rank with the least cost so far.
std::vector<int> owners_of(const std::vector<Parameter>& parameters, const std::vector<double>& costs, int ranks);

/// The parameters as ZeRO shards them: each rank's rows, and the collectives that keep the rest up to date.
class Shards {
 public:
  /// The parameters of `blocks` exist only as shards, except while their block is entered.
  Shards(ProcessGroup& group, const std::vector<Parameter>& parameters, const std::vector<double>& costs,
         std::vector<std::vector<size_t>> blocks);

  [[nodiscard]] const std::vector<ParameterShard>& parameter_shards() const { return parameter_shards_; }
  [[nodiscard]] bool is_sharded(size_t parameter) const { return sharded_[parameter]; }
  /// A rank's rows of a tensor that has the shape of a parameter. There may be none.
  [[nodiscard]] at::Tensor rows(const at::Tensor& x, size_t parameter, int rank) const;

  /// Sums this rank's rows of each tensor over the ranks, in place.
  void reduce_scatter(const Tensors& tensors, const std::vector<size_t>& which);
  /// Fetches the other ranks' rows of the parameters that are always whole. Call it after an update.
  void share_updates();
  /// Fetches a block, and frees the one before.
  void enter(size_t block);
  void make_whole(bool whole);

 private:
  void fetch(const std::vector<size_t>& which);
  void release(size_t block);
  void restore(size_t block);

  ProcessGroup& group_;
  Tensors handles_;
  Tensors weights_;  // Writes to these do not count as changes for autograd.
  std::vector<int> owners_;
  std::vector<ParameterShard> parameter_shards_;
  std::vector<std::vector<size_t>> blocks_;
  std::vector<bool> sharded_, present_;
};

}  // namespace palmette::distributed

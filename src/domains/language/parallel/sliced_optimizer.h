// An optimizer on slices. A rule that needs whole matrices gets each on one host, which sends the new slices back.
// The matrices travel in micro-groups: one arrives and the one before leaves while the hosts update a third.
#pragma once

#include "distributed/sync/owners.h"
#include "domains/language/parallel/model_part.h"
#include "optim/engine/optimizer.h"

namespace palmette::language {

/// Optimizer::costs of the part's parameters, as if they were whole.
std::vector<double> whole_costs(const ModelPart& part, const std::string& name, const Options& options);

class SlicedOptimizer {
 public:
  /// Each shard's `origin` is an index into the part's parameters.
  SlicedOptimizer(const std::string& name, const Options& options, const ModelPart& part,
                  std::vector<distributed::ParameterShard> parameter_shards);

  /// Updates the shards by their grad(). All the slices' ranks call it. Returns what was not finite, if anything.
  std::string step(double factor);

  /// The optimizer of the slices that this rank updates, and of the whole matrices that it hosts.
  [[nodiscard]] optim::GroupOptimizer& own() const { return *optimizer_; }
  /// Returns each shard's optimizer state, which is empty for one that another rank hosts.
  [[nodiscard]] std::vector<NamedState> slots();
  /// Adds "optimizer/NAME.KEY" for a shard, in pieces of the whole state.
  void hold(distributed::RankState& all, size_t shard, distributed::StateTensor like);

 private:
  static constexpr int kEveryRank = -1;

  struct Entry {
    distributed::ParameterShard shard;
    int host = kEveryRank;
    std::optional<size_t> slot;
    at::Tensor whole;
  };

  [[nodiscard]] Slice slice_on(const Entry& entry, int rank) const;
  /// Brings a group's matrices to their hosts, and returns a whole gradient for each that this rank hosts.
  distributed::Tensors gather(const distributed::MicroGroup& group);
  void scatter(const distributed::MicroGroup& group);
  /// Sends `to[r]` to each rank r and fills `from[r]`, in one message each way. This rank's own are copied.
  void exchange(const std::vector<distributed::Tensors>& to, const std::vector<distributed::Tensors>& from);

  const ModelPart& part_;
  distributed::ProcessGroup& slices_;
  std::vector<Entry> entries_;
  std::vector<distributed::MicroGroup> groups_;
  size_t slot_count_ = 0;
  std::unique_ptr<optim::GroupOptimizer> optimizer_;
};

}  // namespace palmette::language

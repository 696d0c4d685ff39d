// A sync policy under a loop that is the user's, which calls once for each batch and may have more than other ranks.
#pragma once

#include "distributed/sync/sync.h"

namespace palmette::distributed {

class Stepwise {
 public:
  explicit Stepwise(const SyncSetup& setup);

  [[nodiscard]] Sync& sync() const { return *sync_; }

  /// Takes one step, or a whole span for a policy that chooses the samples. Throws on all ranks if one had a fault.
  void step(Worker& worker);
  /// Takes part with no samples until no rank has any left. Then all have the same, whole weights.
  void finish(Worker& worker);
  /// Brings the ranks to a point where the state can be read, or written if `overwrites`. Call it before either.
  void settle(Worker& worker, bool overwrites);
  /// Checks that all ranks are about to do the same collective operation, and throws on all if not. Call it before each
  /// one.
  void announce(const std::string& what);

  /// The steps of the spans that have ended.
  [[nodiscard]] int64_t steps() const { return steps_.item<int64_t>(); }
  [[nodiscard]] RankState state() const;

 private:
  void open();
  bool take_step(Worker& worker);
  /// Ends the span, and returns whether any rank saw samples in it.
  bool close(Worker& worker);
  void idle(Worker& worker);

  ProcessGroup& group_;
  std::unique_ptr<Sync> sync_;
  SyncTraits traits_;
  bool lockstep_, open_ = false;
  at::Tensor steps_;
};

}  // namespace palmette::distributed

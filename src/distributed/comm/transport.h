// Tagged messages between ranks: all that MPI or a process group has to give.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>

#include "palmette/core/error.h"

namespace palmette::distributed {

/// A buffer to send to a peer, or to fill from one.
struct Message {
  int peer;
  at::Tensor bytes;  ///< Contiguous uint8 on the CPU, and not empty. Both ends know its size.
};

/// An error that another rank has caused.
struct RankFailure : RunError {
  using RunError::RunError;
};

/// A rank has ended, or its link has.
struct RankLost : RankFailure {
  using RankFailure::RankFailure;
};

/// A rank let the time limit pass. It may still be alive, so nothing can go on without it.
struct RankSilent : RankFailure {
  using RankFailure::RankFailure;
};

inline constexpr double kForever = 1e7;  ///< Seconds.

/// Moves bytes between ranks. ProcessGroup builds its collectives on it.
class Transport {
 public:
  virtual ~Transport() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  /// The number that a rank had at the start, by which messages call it.
  [[nodiscard]] virtual int name_of(int rank) const { return rank; }

  /// Sends `out` and receives `in`, and returns once all are done. Threads may call it at once for different peers or
  /// tags.
  virtual void exchange(int tag, std::span<const Message> out, std::span<const Message> in, double seconds) = 0;

  /// Exchanges messages without a time limit, for a thread beside one that computes. Polling interrupts the computing
  /// thread, so a transport that polls does so only every `nap` seconds unless it is hurried.
  virtual void exchange_aside(int tag, std::span<const Message> out, std::span<const Message> in, double /*nap*/) {
    exchange(tag, out, in, kForever);
  }
  virtual void hurry(bool /*on*/) {}

  /// Says that this rank has given up without telling the others, which must therefore be ended with it.
  virtual void abandon() {}

  /// Whether a process can outlive another.
  [[nodiscard]] virtual bool survives_losses() const { return false; }
  /// Returns true on every rank if all succeeded. Otherwise the dead are left out, the rest are numbered afresh, and no
  /// earlier message arrives any more.
  [[nodiscard]] virtual bool agree_or_regroup(bool succeeded, double /*seconds*/) { return succeeded; }
};

/// Returns a transport of one rank.
std::shared_ptr<Transport> solo();
/// Returns a transport of these ranks of `whole`, numbered in this order. It does not survive the loss of a rank.
std::shared_ptr<Transport> part_of(std::shared_ptr<Transport> whole, std::vector<int> ranks);

[[noreturn]] void throw_lost(int name);
[[noreturn]] void throw_silent(const std::vector<int>& names, double seconds);

}  // namespace palmette::distributed

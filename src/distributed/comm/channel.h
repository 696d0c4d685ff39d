// Point-to-point messages between ranks, which travel while both compute. A message carries its own shapes.
#pragma once

#include <set>

#include "distributed/comm/process_group.h"

namespace palmette::distributed {

class Channel {
 public:
  using Key = std::array<int64_t, 3>;

  /// Opens a channel to the peers, each of which must open one to this rank.
  Channel(ProcessGroup& group, const std::set<int>& peers);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  /// Waits for the channel's threads, up to a time limit. If the channel was not closed, it first tells the peers why
  /// this rank gives up, and they throw that error.
  ~Channel();

  /// Queues a message and returns at once, also on a GPU. The tensors must not change afterwards. The peer may be this
  /// rank.
  void send(int peer, const Key& key, const Tensors& tensors);
  /// Whether take would return or throw at once.
  [[nodiscard]] bool has(int peer, const Key& key) const;
  /// Waits for a message. Its tensors are on the CPU, unless it is this rank's own.
  [[nodiscard]] Tensors take(int peer, const Key& key);
  /// Returns once all the messages to and from this rank have arrived.
  void close();

 private:
  struct Queues;

  /// Waits until `done`. Throws whatever has gone wrong meanwhile, or that `peer` is silent.
  void wait(const std::function<bool()>& done, const std::function<int()>& peer);

  ProcessGroup& group_;
  std::shared_ptr<Queues> queues_;
  bool closing_ = false;
};

}  // namespace palmette::distributed

// A set of ranks, and what they do together.
#pragma once

#include <c10/core/thread_pool.h>

#include <atomic>
#include <future>
#include <thread>

#include "distributed/comm/collectives.h"
#include "distributed/comm/transport.h"

namespace palmette::distributed {

/// Marks an error that all the ranks threw at the same point, so that they can still communicate.
struct Agreed {};
struct AgreedInputError : InputError, Agreed {
  using InputError::InputError;
};
struct AgreedRunError : RunError, Agreed {
  using RunError::RunError;
};

/// Whether a message can be sent from a tensor, or received into it, where it lies.
inline bool is_plain(const at::Tensor& x) { return x.is_cpu() && x.is_contiguous(); }
/// Returns a tensor's bytes: a view where that is possible, or else a copy.
at::Tensor bytes_of(const at::Tensor& x);
/// The tensors' entries, one after another.
at::Tensor joined(const Tensors& tensors);
void split_into(const at::Tensor& flat, const Tensors& tensors);

/// A set of ranks and the collectives among them. Rank 0 is the leader.
class ProcessGroup {
 public:
  /// Messages of different tags do not mix. A collective takes its own; these are for messages between two ranks.
  enum Tag : uint8_t { kPair = 2, kHub = 3 };

  ProcessGroup(std::shared_ptr<Transport> transport, double timeout);
  /// Makes a subgroup of some ranks of `whole`, this one among them, in the given order. It shares the counters,
  /// timeout and communication thread. Two ranks must come to the collectives of all their groups in the same order.
  ProcessGroup(const ProcessGroup& whole, std::vector<int> ranks);
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  ~ProcessGroup();

  [[nodiscard]] int rank() const { return transport_->rank(); }
  [[nodiscard]] int size() const { return transport_->size(); }
  [[nodiscard]] bool leads() const { return rank() == 0; }
  [[nodiscard]] int name_of(int rank) const { return transport_->name_of(rank); }
  [[nodiscard]] int name() const { return name_of(rank()); }

  /// A rank's number: name_of(rank), or its index in the group if the group is only a part of the ranks.
  [[nodiscard]] int number_of(int rank) const { return is_part_ ? rank : name_of(rank); }

  /// The limit on any one wait, in seconds.
  [[nodiscard]] double timeout() const { return common_->timeout; }
  void set_timeout(double seconds) { common_->timeout = seconds; }
  [[nodiscard]] int64_t bytes_sent() const { return common_->bytes_sent; }
  void count_sent(int64_t bytes) { common_->bytes_sent += bytes; }
  /// How long the thread that trains has waited for other ranks.
  [[nodiscard]] double waited() const { return common_->waited; }

  /// Makes the collectives of a group or of a subgroup. Its ranks call it together.
  using Connect = std::function<std::unique_ptr<Collectives>(ProcessGroup&)>;
  /// Names the device that this rank computes on. Unless `connect` is empty, it gives the collectives for its tensors.
  void use_device(c10::Device device, Connect connect);
  /// Whether the device has collectives of its own. Its library must get them in one order, so `later` then runs at
  /// once.
  [[nodiscard]] bool is_connected() const { return common_->connect != nullptr; }

  /// Sends `to[r]` to each rank r, and fills `from[r]` from it. This rank's own tensors are skipped, as are undefined
  /// and empty ones.
  void exchange(const Tensors& to, const Tensors& from, int tag = -1);
  /// An exchange that every rank takes part in, so that it can stay on a device. Each gives at least one tensor, and
  /// all have one type.
  void all_to_all(const Tensors& to, const Tensors& from);
  /// Sends `out` to one rank and fills `in` from one rank.
  void exchange_with(int receiver, const at::Tensor& out, int sender, const at::Tensor& in);
  void send(int peer, const at::Tensor& x, Tag tag);
  void receive(int peer, const at::Tensor& x, Tag tag);

  /// Returns every rank's value, stacked as [ranks, ...].
  [[nodiscard]] at::Tensor all_gather(const at::Tensor& x);
  [[nodiscard]] at::Tensor all_gather(const std::vector<double>& numbers);
  [[nodiscard]] std::vector<std::string> all_gather(const std::string& text);
  /// Sums over the ranks, in place. Messages add types narrower than float32 in float32.
  void all_reduce(const at::Tensor& x);
  void all_reduce(const Tensors& tensors);
  /// The sum of what the ranks have for this one, where `parts[r]` is for rank r.
  [[nodiscard]] at::Tensor reduce_scatter(const Tensors& parts);
  /// Fills `parts[r]` from rank r.
  void all_gather_into(const Tensors& parts);
  /// Gives every rank the leader's values.
  void broadcast(const Tensors& tensors);
  [[nodiscard]] std::string broadcast(const std::string& text);
  /// Broadcasts only if some rank's tensors differ from the leader's, and returns whether any did.
  bool make_equal(const Tensors& tensors);

  /// Runs `work`, which sends nothing. If it throws on any rank, all throw its message as an Agreed error.
  void together(const std::function<void()>& work);
  /// Throws an Agreed error unless every rank gives the same text.
  void require_same(const std::string& text, std::string_view what);

  /// Lets surviving() outlive a rank, if the transport can. A device's library cannot, so it is then not used.
  void tolerate_losses();
  [[nodiscard]] bool tolerant() const { return tolerant_; }
  /// Called whenever ranks have been lost. It throws if the rest cannot go on.
  std::function<void()> on_loss;
  /// Repeats `work` among the survivors until it has ended on all of them. So it should change nothing that it reads.
  void surviving(const std::function<void()>& work);

  /// Runs the job on the communication thread, after those given before.
  [[nodiscard]] std::future<void> later(std::function<void()> job);
  /// Runs the job on a thread of its own. It may only send and receive.
  [[nodiscard]] static std::future<void> beside(std::function<void()> job);
  /// Runs a blocking call, and counts its time as waiting.
  void await(const std::function<void()>& blocking);

 private:
  friend class Channel;

  /// What a group shares with its subgroups.
  struct Common {
    double timeout = 0;
    std::atomic<int64_t> bytes_sent = 0;
    double waited = 0;
    bool awaiting = false;
    std::thread::id trainer = std::this_thread::get_id();
    std::exception_ptr comm_failure;
    std::optional<c10::Device> device;
    Connect connect;
    std::unique_ptr<c10::ThreadPool> comm_thread;
  };

  /// Returns the collectives for x: the device's own if x is on the connected device, and otherwise those by messages.
  Collectives& collectives_for(const at::Tensor& x);
  void transfer(const std::vector<std::pair<int, at::Tensor>>& to, const std::vector<std::pair<int, at::Tensor>>& from,
                int tag);

  std::shared_ptr<Transport> transport_;
  std::shared_ptr<Common> common_;
  std::unique_ptr<Collectives> by_messages_, on_device_;
  bool tolerant_ = false, is_part_ = false;
};

}  // namespace palmette::distributed

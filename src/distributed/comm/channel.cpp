#include "distributed/comm/channel.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <condition_variable>
#include <deque>

#include "core/require.h"
#include "ops/device.h"

namespace palmette::distributed {
namespace {

// An envelope holds the key, the number of tensors, and for each its type, its number of axes and their sizes.
constexpr int64_t kEnvelope = 96;
constexpr int64_t kLast = -1;  // The key of a rank's last message, which may hold its reason for giving up.
constexpr double kIdleNap = 8e-3, kBusyNap = 1e-3;  // Between messages, and within one.

struct Envelope {
  Channel::Key key{};
  Tensors tensors;
};

at::Tensor envelope_of(const Envelope& message) {
  std::vector<int64_t> words(message.key.begin(), message.key.end());
  words.push_back(std::ssize(message.tensors));
  for (const at::Tensor& x : message.tensors) {
    words.insert(words.end(), {static_cast<int64_t>(x.scalar_type()), x.dim()});
    words.insert(words.end(), x.sizes().begin(), x.sizes().end());
  }
  require(std::ssize(words) <= kEnvelope, "a stage gives {} tensors, and at most 15 of four axes can be sent",
          message.tensors.size());
  words.resize(kEnvelope);
  return at::tensor(words);
}

Envelope empty_message(const at::Tensor& envelope) {
  const int64_t* word = envelope.const_data_ptr<int64_t>();
  Envelope message{{word[0], word[1], word[2]}, Tensors(word[3])};
  word += 4;
  for (at::Tensor& x : message.tensors) {
    x = at::empty(at::IntArrayRef(word + 2, word[1]), static_cast<at::ScalarType>(word[0]));
    word += 2 + word[1];
  }
  return message;
}

std::vector<Message> messages_of(int peer, const Tensors& tensors) {
  std::vector<Message> messages;
  for (const at::Tensor& x : tensors) {
    if (x.numel() > 0) messages.push_back({peer, bytes_of(x.resolve_conj())});
  }
  return messages;
}

}  // namespace

/// What the threads share. They may outlive the Channel, if a peer has stopped answering.
struct Channel::Queues {
  void deliver(int peer) {
    for (bool last = false; !last;) {
      std::unique_lock lock(mutex);
      changed.wait(lock, [&] { return !outgoing[peer].empty(); });
      const auto [envelope, download] = std::move(outgoing[peer].front());
      outgoing[peer].pop_front();
      lock.unlock();
      const std::vector<Message> contents = messages_of(peer, download.get());
      last = *envelope.const_data_ptr<int64_t>() == kLast;
      transport->exchange_aside(ProcessGroup::kPair, messages_of(peer, {envelope}), {}, kBusyNap);
      if (!contents.empty()) transport->exchange_aside(ProcessGroup::kPair, contents, {}, kBusyNap);
    }
  }

  void listen(int peer) {
    for (const at::Tensor envelope = at::empty({kEnvelope}, at::kLong);;) {
      transport->exchange_aside(ProcessGroup::kPair, {}, messages_of(peer, {envelope}), kIdleNap);
      Envelope message = empty_message(envelope);
      if (const auto contents = messages_of(peer, message.tensors); !contents.empty())
        transport->exchange_aside(ProcessGroup::kPair, {}, contents, kBusyNap);
      if (message.key[0] == kLast && message.tensors.empty()) return;
      if (message.key[0] == kLast)
        throw RankLost(
            std::string(static_cast<const char*>(message.tensors[0].data_ptr()), message.tensors[0].nbytes()));
      const std::scoped_lock lock(mutex);
      arrived[{peer, message.key}] = std::move(message.tensors);
      changed.notify_all();
    }
  }

  void work(void (Queues::*job)(int), int peer) {
    std::string trouble;
    try {
      (this->*job)(peer);
    } catch (const std::exception& error) {
      trouble = error.what();
    }
    const std::scoped_lock lock(mutex);
    if (failure.empty()) failure = trouble;
    working.erase(working.find(peer));
    changed.notify_all();
  }

  std::shared_ptr<Transport> transport;
  std::set<int> peers;
  std::mutex mutex;
  std::condition_variable changed;
  std::map<int, std::deque<std::pair<at::Tensor, ops::Download>>> outgoing;
  std::map<std::pair<int, Key>, Tensors> arrived;
  std::multiset<int> working;  // The peer of each thread.
  std::string failure;
  bool timed_out = false;
};

Channel::Channel(ProcessGroup& group, const std::set<int>& peers) : group_(group), queues_(std::make_shared<Queues>()) {
  queues_->transport = group.transport_;
  queues_->peers = peers;
  queues_->peers.erase(group.rank());
  const std::scoped_lock lock(queues_->mutex);
  for (const int peer : queues_->peers) {
    for (const auto job : {&Queues::listen, &Queues::deliver}) {
      queues_->working.insert(peer);
      std::thread([queues = queues_, job, peer] { queues->work(job, peer); }).detach();
    }
  }
}

Channel::~Channel() {
  std::unique_lock lock(queues_->mutex);
  const std::string why =
      queues_->failure.empty() ? fmt::format("rank {} has failed", group_.name()) : queues_->failure;
  lock.unlock();
  const at::Tensor text = at::tensor(std::vector<uint8_t>(why.begin(), why.end()), at::kByte);
  for (const int peer : closing_ ? std::set<int>() : queues_->peers) send(peer, {kLast}, {text});
  lock.lock();
  const std::chrono::duration<double> patience(queues_->timed_out ? 0.2 : group_.timeout());
  queues_->changed.wait_for(lock, patience, [&] { return queues_->working.empty(); });
}

void Channel::send(int peer, const Key& key, const Tensors& tensors) {
  if (peer == group_.rank()) {
    const std::scoped_lock lock(queues_->mutex);
    queues_->arrived[{peer, key}] = tensors;
    return;
  }
  TORCH_CHECK(queues_->peers.contains(peer), "no post is open to rank ", peer);
  const at::Tensor envelope = envelope_of({key, tensors});
  ops::Download contents(tensors);
  group_.count_sent(static_cast<int64_t>(envelope.nbytes()));
  for (const at::Tensor& x : tensors) group_.count_sent(static_cast<int64_t>(x.nbytes()));
  const std::scoped_lock lock(queues_->mutex);
  queues_->outgoing[peer].emplace_back(envelope, std::move(contents));
  queues_->changed.notify_all();
}

void Channel::wait(const std::function<bool()>& done, const std::function<int()>& peer) {
  group_.await([&] {
    std::unique_lock lock(queues_->mutex);
    if (done() && queues_->failure.empty()) return;
    queues_->transport->hurry(true);
    const auto calm = c10::make_scope_exit([&] { queues_->transport->hurry(false); });
    queues_->timed_out = !queues_->changed.wait_for(lock, std::chrono::duration<double>(group_.timeout()),
                                                    [&] { return done() || !queues_->failure.empty(); });
    if (!queues_->failure.empty()) throw RankLost(queues_->failure);
    try {
      if (queues_->timed_out) throw_silent({group_.name_of(peer())}, group_.timeout());
    } catch (const RankSilent& silence) {
      queues_->failure = silence.what();
      throw;
    }
  });
}

bool Channel::has(int peer, const Key& key) const {
  const std::scoped_lock lock(queues_->mutex);
  return queues_->arrived.contains({peer, key}) || !queues_->failure.empty();
}

Tensors Channel::take(int peer, const Key& key) {
  wait([&] { return queues_->arrived.contains({peer, key}); }, [&] { return peer; });
  const std::scoped_lock lock(queues_->mutex);
  return std::move(queues_->arrived.extract({peer, key}).mapped());
}

void Channel::close() {
  closing_ = true;
  for (const int peer : queues_->peers) send(peer, {kLast}, {});
  wait([&] { return queues_->working.empty(); }, [&] { return *queues_->working.begin(); });
}

}  // namespace palmette::distributed

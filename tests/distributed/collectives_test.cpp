// The collectives of large groups, on ranks that are threads.
#include <condition_variable>
#include <deque>

#include "distributed/comm/process_group.h"
#include "support/support.h"

namespace palmette::testing {
namespace {

using distributed::Message;
using distributed::ProcessGroup;

struct Mailbox {
  std::mutex mutex;
  std::condition_variable filled;
  std::map<int, std::deque<at::Tensor>> letters;  // By their senders.
};

/// What one rank has sent.
struct Traffic {
  int64_t messages = 0, most_open = 0, bytes = 0;
  std::set<int> peers;
};

class ThreadTransport final : public distributed::Transport {
 public:
  ThreadTransport(std::vector<Mailbox>& boxes, int rank, Traffic& traffic)
      : boxes_(boxes), rank_(rank), traffic_(traffic) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(boxes_.size()); }

  void exchange(int /*tag*/, std::span<const Message> out, std::span<const Message> in, double /*seconds*/) override {
    traffic_.most_open = std::max(traffic_.most_open, std::ssize(out) + std::ssize(in));
    for (const auto& [peer, bytes] : out) {
      ++traffic_.messages;
      traffic_.bytes += bytes.numel();
      traffic_.peers.insert(peer);
      const std::scoped_lock lock(boxes_[peer].mutex);
      boxes_[peer].letters[rank_].push_back(bytes.clone());
      boxes_[peer].filled.notify_one();
    }
    for (const Message& message : in) {
      std::unique_lock lock(boxes_[rank_].mutex);
      std::deque<at::Tensor>& letters = boxes_[rank_].letters[message.peer];
      boxes_[rank_].filled.wait(lock, [&] { return !letters.empty(); });
      EXPECT_EQ(letters.front().numel(), message.bytes.numel());
      message.bytes.copy_(letters.front());
      letters.pop_front();
    }
  }

 private:
  std::vector<Mailbox>& boxes_;
  int rank_;
  Traffic& traffic_;
};

std::vector<Traffic> on_threads(int ranks, const std::function<void(ProcessGroup&)>& work) {
  std::vector<Mailbox> boxes(ranks);
  std::vector<Traffic> traffic(ranks);
  std::vector<std::future<void>> running;
  running.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    running.push_back(ProcessGroup::beside([&, rank] {
      ProcessGroup group(std::make_shared<ThreadTransport>(boxes, rank, traffic[rank]), 60);
      work(group);
    }));
  }
  for (std::future<void>& rank : running) rank.get();
  return traffic;
}

class LargeGroup : public ::testing::TestWithParam<int> {};

TEST_P(LargeGroup, SumsAndBroadcastsInMessagesThatGrowAsTheLogarithmOfTheRanks) {
  const int ranks = GetParam();
  const at::Tensor values = at::arange(2 * ranks + 5, at::kDouble);
  const auto rounds = static_cast<int64_t>(std::bit_width(static_cast<unsigned>(ranks - 1)));
  const auto work = [&](ProcessGroup& group) {
    const at::Tensor sum = values * (group.rank() + 1), copy = values + group.rank();
    group.all_reduce(sum);
    EXPECT_TRUE(sum.equal(values * (ranks * (ranks + 1) / 2)));
    group.broadcast({copy});
    EXPECT_TRUE(copy.equal(values));
  };
  for (const Traffic& sent : on_threads(ranks, work)) {
    EXPECT_LE(sent.most_open, 2);
    EXPECT_LE(sent.messages, 3 * rounds);
  }
}

INSTANTIATE_TEST_SUITE_P(Ranks, LargeGroup, ::testing::Values(9, 13, 64, 1024));

TEST(Collectives, ALargeTensorGoesRoundARingWithTheLeastBytes) {
  constexpr int64_t kRanks = 11, kSize = kRanks << 16;
  const auto work = [](ProcessGroup& group) {
    const at::Tensor x = at::arange(kSize, at::kFloat).add_(group.rank());
    group.all_reduce(x);
    EXPECT_TRUE(x.equal(at::arange(kSize, at::kFloat) * kRanks + kRanks * (kRanks - 1) / 2));
  };
  for (const Traffic& sent : on_threads(kRanks, work)) {
    EXPECT_EQ(sent.bytes, 2 * (kRanks - 1) * (kSize / kRanks) * 4);
    EXPECT_EQ(sent.peers.size(), 2U);
    EXPECT_LE(sent.most_open, 2);
  }
}

TEST(Collectives, PartsMayBeUnequalOrEmptyAndNarrowSumsLoseNothingOnTheWay) {
  on_threads(10, [](ProcessGroup& group) {
    const std::vector<std::string> texts = group.all_gather(std::string(group.rank() % 3, 'x'));
    for (size_t rank = 0; rank < texts.size(); ++rank) EXPECT_EQ(texts[rank], std::string(rank % 3, 'x'));
    const at::Tensor x = at::full({3}, group.leads() ? 256 : 1, at::kBFloat16);  // 256 + 1 rounds back to 256.
    group.all_reduce(x);
    EXPECT_TRUE(x.equal(at::full({3}, 265, at::kBFloat16)));
  });
}

}  // namespace
}  // namespace palmette::testing

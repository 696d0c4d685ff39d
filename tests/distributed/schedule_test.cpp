#include "core/random.h"
#include "distributed/pipeline/partition.h"
#include "distributed/pipeline/simulator.h"
#include "distributed/pipeline/swarm.h"
#include "palmette/core/error.h"
#include "support/support.h"

namespace palmette::testing {
namespace {

using namespace distributed;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

/// Each rank's forward pass, input gradient and weight gradient take 1 in all.
double makespan(const ScheduleShape& shape) {
  const double each = 1.0 / shape.chunks;
  return simulate(make_schedule(shape),
                  {std::vector(static_cast<size_t>(shape.ranks) * shape.chunks, StageCost{each, each, each})})
      .makespan;
}

TEST(Schedule, MakespansHaveTheirClosedForms) {
  for (const int p : {1, 2, 3, 4, 7}) {
    for (const int m : {p, 2 * p, 5 * p}) {
      SCOPED_TRACE(fmt::format("{} ranks, {} micro-batches", p, m));
      EXPECT_EQ(makespan({"gpipe", p, 1, m}), 3 * (m + p - 1));
      EXPECT_EQ(makespan({"1f1b", p, 1, m}), 3 * (m + p - 1));
      EXPECT_EQ(makespan({"interleaved", p, 2, m}), 3 * m + 1.5 * (p - 1));
      EXPECT_EQ(makespan({"2bp", p, 1, m}), 3 * m + p - 1);
      EXPECT_EQ(makespan({.name = "2bw", .ranks = p, .micro_batches = m, .batches = 6}), 3 * (6 * m + p - 1));
      EXPECT_LE(makespan({"zeropp", p, 2, m, m}), makespan({"gpipe", p, 2, m}) - (p > 1 ? 0.5 : 0));
    }
  }
}

TEST(Schedule, ZeroPpTakesTurnsInTheLastStageAndFetchesAhead) {
  const ScheduleShape shape{"zeropp", 2, 2, 8};
  const Schedule schedule = make_schedule(shape);
  std::string last_stage;
  for (const Action& action : schedule.lists[1]) {
    if (action.stage == 3 && action.reads_weights() && action.micro < 2) last_stage += action_name(action, false);
  }
  EXPECT_EQ(last_stage, "F0I0F1I1");
  EXPECT_EQ(makespan({"zeropp", 4, 2, 8}), 25.5);  // Idle for 5.9% of the time.
  const auto with_fetches = [&](double seconds) {
    return simulate(schedule, {.stages = std::vector(4, StageCost{.gather = seconds}), .keeps_gathered = true})
        .makespan;
  };
  EXPECT_LE(with_fetches(2), with_fetches(0) + 2 * 2);  // Of each rank's five fetches, only the first is waited for.
}

TEST(Schedule, EveryShapeThatIsAcceptedRunsEachPassOnce) {
  Random random(1);
  for (int trial = 0; trial < 400; ++trial) {
    ScheduleShape shape{std::array{"gpipe", "1f1b", "interleaved", "2bp", "zeropp", "2bw"}[trial % 6]};
    const auto draw = [&](int most) { return 1 + static_cast<int>(random.below(most)); };
    std::tie(shape.ranks, shape.micro_batches, shape.unit, shape.batches) =
        std::tuple{draw(5), draw(12), draw(6) - 1, 1};
    if (trial % 2 == 0) shape.chunks = draw(3);
    if (!misfit(shape).empty()) continue;
    const Schedule schedule = make_schedule(shape);
    EXPECT_EQ(deadlock_of(schedule), "");
    double work = 0;
    for (const auto& rank : simulate(schedule, {std::vector(schedule.stages, StageCost{1, 10, 100})}).ranks) {
      for (const TimedAction& done : rank) work += done.end - done.start;
    }
    EXPECT_EQ(work, 111 * schedule.stages * shape.micro_batches);
  }
}

TEST(Schedule, RanksHoldWhatTheirScheduleSays) {
  const auto held = [](const char* name) {
    std::vector<int> counts;
    for (const InFlight& stage : most_in_flight(make_schedule({name, 4, 1, 8})))
      counts.push_back(stage.kept + stage.deferred);
    return counts;
  };
  EXPECT_THAT(held("gpipe"), ElementsAre(8, 8, 8, 8));
  EXPECT_THAT(held("1f1b"), ElementsAre(4, 3, 2, 1));
  EXPECT_THAT(held("2bp"), ElementsAre(4, 4, 4, 4));
}

TEST(Schedule, ALinkCarriesOneMessageAtATime) {
  Costs costs{{{.bytes = 5}, {}}, [](int, int) { return Link{0.5, 1}; }};
  // Three outputs queue for the link, and so do their gradients.
  EXPECT_EQ(simulate(make_schedule({"gpipe", 2, 1, 3}), costs).makespan, (1 + 15.5 + 1) + (2 + 15.5 + 2));
}

TEST(Schedule, BadListsAreRefusedByCause) {
  const auto refused = [](const std::string& first, const std::string& second, const std::string& words) {
    EXPECT_THAT([&] { make_schedule({.name = "custom", .ranks = 2, .micro_batches = 2, .order = {first, second}}); },
                ThrowsMessage<InputError>(HasSubstr(words)));
  };
  refused("F0 B0 F1 B1", "F0 F1 B0 B1", "deadlock: rank 0 waits at B0, rank 1 waits at F1");
  refused("F0 F1 B0 B1", "F0 I0 F1 B1", "stage 1 must take micro-batch 0");
  refused("F0 F1 B0 B1", "F0 B0 F1 B1 B1", "'FBB'");
  refused("F0 F1 B0 B1", "F0 B0 F2 B2", "there are 2 micro-batches");
  refused("1F0", "", "rank 0 has no stage 1");
  refused("F0 X1", "", "'x1' is no action");
}

double slowest(const std::vector<std::vector<double>>& seconds, const Cuts& cuts) {
  std::vector<double> stages(cuts.size() - 1);
  for (int layer = 0; layer < cuts.back(); ++layer)
    stages[stage_of_layer(cuts, layer)] += seconds[stage_of_layer(cuts, layer) % seconds.size()][layer];
  return std::ranges::max(stages);
}

TEST(Partition, MatchesBruteForceOnRanksOfUnequalSpeed) {
  constexpr int kLayers = 9;
  Random random(2);
  for (int trial = 0; trial < 100; ++trial) {
    std::vector seconds(1 + random.below(3), std::vector<double>(kLayers));
    for (std::vector<double>& rank : seconds)
      std::ranges::generate(rank, [&] { return static_cast<double>(random.below(20)); });
    const int stages = static_cast<int>(seconds.size()) * (1 + trial % 2);
    double best = HUGE_VAL;
    for (unsigned marks = 0; marks < 1U << (kLayers - 1); ++marks) {
      Cuts cuts = {0};
      for (int layer = 1; layer <= kLayers; ++layer) {
        if (layer == kLayers || (marks >> (layer - 1) & 1) != 0) cuts.push_back(layer);
      }
      if (std::ssize(cuts) == stages + 1) best = std::min(best, slowest(seconds, cuts));
    }
    const Cuts found = balanced_cuts(seconds, stages);
    EXPECT_EQ(slowest(seconds, found), best);
    EXPECT_EQ(std::ranges::adjacent_find(found, std::greater_equal()), found.end());
  }
}

std::vector<int64_t> forwards_of(const Schedule& schedule) {
  std::vector<int64_t> counts;
  counts.reserve(schedule.lists.size());
  for (const Actions& list : schedule.lists)
    counts.push_back(std::ranges::count(list, Action::Kind::kForward, &Action::kind));
  return counts;
}

TEST(Swarm, RoutesByTheSpeedThatItSees) {
  Swarm swarm({1, 1}, {4, 3, 1});
  EXPECT_THAT(swarm.ranks_of(1), ElementsAre(1, 2));
  EXPECT_THAT(forwards_of(swarm.schedule(16)), ElementsAre(16, 12, 4));
  for (int step = 0; step < 100; ++step) swarm.observe(2, 4, 4.0 / 3);
  EXPECT_THAT(forwards_of(swarm.schedule(16)), ElementsAre(16, 8, 8));
  EXPECT_EQ(deadlock_of(swarm.schedule(16)), "");
}

TEST(Swarm, APeerMovesToAStageThatHasLostItsOwn) {
  Swarm swarm({1, 1}, {1, 1, 1, 1, 1, 1});
  EXPECT_FALSE(swarm.best_transfer());
  EXPECT_FALSE(swarm.keep_only({0, 2, 4, 5}));
  swarm.apply(swarm.best_transfer().value_or(Swarm::Transfer{0, 0}));
  EXPECT_THAT(forwards_of(swarm.schedule(8)), ElementsAre(4, 4, 4, 4));
  EXPECT_FALSE(swarm.best_transfer());
  EXPECT_EQ(swarm.keep_only({2, 4}), 1);
}

TEST(BalancedBins, AreNearTheBestOfAllSplits) {
  Random random(3);
  double excess = 0;
  for (int trial = 0; trial < 50; ++trial) {
    std::vector<double> costs(10);
    for (double& cost : costs) cost = std::exp(3 * random.uniform());
    const auto heavier = [&](const auto& bin_of) {
      std::array<double, 2> sums{};
      for (size_t i = 0; i < costs.size(); ++i) sums.at(bin_of(i)) += costs[i];
      return std::ranges::max(sums);
    };
    double best = INFINITY;
    for (size_t split = 0; split < 1024; ++split)
      best = std::min(best, heavier([&](size_t i) { return split >> i & 1; }));
    const std::vector<int64_t> bins = distributed::balanced_bins(costs, 2);
    excess += (heavier([&](size_t i) { return bins[i]; }) / best - 1) / 50;
  }
  EXPECT_LT(excess, 0.005);
}

}  // namespace
}  // namespace palmette::testing

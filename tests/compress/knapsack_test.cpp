#include "compress/blocks/knapsack.h"

#include "core/random.h"
#include "support/support.h"

namespace palmette::testing {
namespace {

using compress::Knapsack;

TEST(Knapsack, MatchesBruteForceAndNeverExceedsItsBudget) {
  Random random(3);
  for (const int64_t largest : {50, 50'000'000}) {
    std::vector<Knapsack::Item> items(5);
    for (Knapsack::Item& item : items) {
      while (item.size() < 4) item.push_back({1 + random.below(largest), random.uniform()});
    }
    const Knapsack knapsack(items);
    std::vector<Knapsack::Choice> all(1024);
    for (size_t n = 0; n < 1024; ++n) all[n] = knapsack.total_of({n % 4, n / 4 % 4, n / 16 % 4, n / 64 % 4, n / 256});
    const auto best_within = [&](int64_t bytes) {
      double least = INFINITY;
      for (const Knapsack::Choice& each : all) least = each.bytes <= bytes ? std::min(least, each.loss) : least;
      return least;
    };
    const int64_t slack = largest / 1000;  // Sizes are rounded up.
    for (int64_t budget = knapsack.least_bytes(); budget < 5 * largest; budget += largest / 7) {
      const Knapsack::Choice found = knapsack.total_of(knapsack.within_bytes(budget));
      EXPECT_LE(found.bytes, budget);
      EXPECT_LE(found.loss, best_within(budget - slack) + 1e-12);
      const Knapsack::Choice smallest = knapsack.total_of(knapsack.within_loss(found.loss + 1e-9));
      EXPECT_LE(smallest.loss, found.loss + 1e-9);
      EXPECT_GT(best_within(smallest.bytes - 1 - slack), found.loss);
    }
  }
}

}  // namespace
}  // namespace palmette::testing

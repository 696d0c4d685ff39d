#include "distributed/sync/owners.h"

#include "support/support.h"

namespace palmette::testing {
namespace {

using namespace distributed;
using ::testing::ElementsAre;

TEST(Owners, EachBucketIsCutIntoRunsByWhatTheRanksStillLack) {
  const std::vector<double> costs = {1, 1, 0, 1, 1, 7, 2, 3, 0};
  std::vector<Parameter> parameters(costs.size(), {"", at::empty({8, 8})});
  parameters[8].value = at::empty({3});
  // The second bucket is the costlier, and leaves the ranks with 7 and 5 of the 8 that each should have.
  EXPECT_THAT(owners_of(parameters, costs, {{0, 1, 2, 3, 4}, {5, 6, 7, 8}}, 2),
              ElementsAre(0, 1, kByRows, 1, 1, 0, 1, 1, 0));
}

TEST(Owners, ATransformersBucketsAndItsWholeStepAreBothBalanced) {
  std::vector<double> costs;
  Buckets buckets(6);
  for (size_t block = 0; block < 24; ++block) {
    for (const double cost : {4, 1, 1, 4, 11, 11, 11}) {
      buckets[block / 4].push_back(costs.size());
      costs.push_back(cost);
    }
  }
  for (const int ranks : {2, 3, 8}) {
    const std::vector<int> owners =
        owners_of(std::vector<Parameter>(costs.size(), {"", at::empty({8, 8})}), costs, buckets, ranks);
    std::vector<double> loads(ranks);
    for (const std::vector<size_t>& bucket : buckets) {
      std::vector<double> own(ranks);
      for (const size_t i : bucket) {
        own[owners[i]] += costs[i];
        loads[owners[i]] += costs[i];
      }
      EXPECT_LE(std::ranges::max(own), 4 * 43.0 / ranks + 2 * 11);
    }
    EXPECT_LE(std::ranges::max(loads), 24 * 43.0 / ranks + 11);
  }
}

TEST(Owners, MicroGroupsKeepWithinTheirCapacityAndGiveEveryRankWork) {
  const std::vector<double> costs = {2, 9, 0, 2, 8, 2, 2, 3};
  const std::vector<MicroGroup> groups = micro_groups(costs, costs, 5, 2);
  ASSERT_EQ(groups.size(), 3);
  EXPECT_THAT(groups[0].members, ElementsAre(1, 4));
  EXPECT_THAT(groups[0].hosts, ElementsAre(0, 1));
  EXPECT_THAT(groups[1].members, ElementsAre(7, 0, 3, 5));
  EXPECT_THAT(groups[1].hosts, ElementsAre(1, 0, 0, 1));
  EXPECT_THAT(groups[2].members, ElementsAre(6));
}

}  // namespace
}  // namespace palmette::testing

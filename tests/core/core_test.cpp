#include <set>

#include "core/random.h"
#include "core/text.h"
#include "support/support.h"

namespace palmette::testing {
namespace {

TEST(Random, IsSplitMix64) {
  Random random(1234567);  // The values of Vigna's splitmix64.c.
  EXPECT_EQ(random.next(), 6457827717110365317U);
  EXPECT_EQ(random.next(), 3203168211198807973U);
}

TEST(Random, AShuffleThatIsNotHeldIsAPermutation) {
  for (const int64_t size : {1, 2, 7, 64, 1000}) {
    std::set<int64_t> places;
    for (int64_t i = 0; i < size; ++i) places.insert(shuffled(i, size, 3));
    EXPECT_EQ(std::ssize(places), size);
    EXPECT_EQ(*places.begin(), 0);
    EXPECT_EQ(*places.rbegin(), size - 1);
  }
}

TEST(Text, OnlyASlipGetsASuggestion) {
  EXPECT_EQ(suggestion("Adamv", {"muon", "adamw"}), " Did you mean 'adamw'?");
  EXPECT_EQ(suggestion("levenberg", {"muon", "adamw"}, "none"), "none");
}

TEST(Files, AFileOverItsLimitIsRefusedAndALockExcludesAnother) {
  const TemporaryFile file("core", "12345");
  EXPECT_EQ(read_file(file.path, 5), "12345");
  EXPECT_THROW(std::ignore = read_file(file.path, 4), InputError);
  const File first(file.path, File::Mode::kUpdate), second(file.path, File::Mode::kUpdate);
  EXPECT_TRUE(first.try_lock());
  EXPECT_FALSE(second.try_lock());
}

}  // namespace
}  // namespace palmette::testing

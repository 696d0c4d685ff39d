#include "domains/language/jinja/limits.h"

#include <utility>

#include "core/require.h"

namespace palmette::jinja {
namespace {

thread_local int64_t work_left = INT64_MAX;

}  // namespace

Budget::Budget(int64_t work) : outer_(std::exchange(work_left, work)) {}
Budget::~Budget() { work_left = outer_; }

void Budget::spend(size_t work) {
  work_left -= static_cast<int64_t>(work);
  require(work_left >= 0, "it takes too long, and was stopped");
}

void Budget::require_size(size_t bytes) {
  require(bytes <= kLargestValue, "it makes a text or a list of over {} MiB", kLargestValue >> 20);
}

Nesting::Nesting(int& depth, int most) : depth_(depth) {
  require(depth < most, "it nests deeper than {} levels", most);
  ++depth;
}

}  // namespace palmette::jinja

#pragma once

#include <string>
#include <vector>

namespace palmette::testing {

/// A parser under test. On any bytes it either returns or throws InputError.
struct FuzzTarget {
  std::string name;
  void (*parse)(const std::string& bytes);
  std::string sample;  ///< A valid input to mutate.
};

const std::vector<FuzzTarget>& fuzz_targets();

}  // namespace palmette::testing

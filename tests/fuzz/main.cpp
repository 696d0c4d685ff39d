// The libFuzzer entry. An input's first byte chooses the parser. Inputs start from the parsers' samples.
#include <algorithm>
#include <cstdint>

#include "fuzz/targets.h"
#include "palmette/core/error.h"

// NOLINTBEGIN(readability-identifier-naming): libFuzzer fixes these names.
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  constexpr unsigned kRestartEvery = 64;
  const auto& targets = palmette::testing::fuzz_targets();
  const size_t chosen = seed / kRestartEvery % targets.size();
  if (seed % kRestartEvery == 0 && targets[chosen].sample.size() < max_size) {
    data[0] = static_cast<uint8_t>(chosen);
    size = std::ranges::copy(targets[chosen].sample, data + 1).out - data;
  }
  return LLVMFuzzerMutate(data, size, max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto& targets = palmette::testing::fuzz_targets();
  try {
    if (size > 0) targets[data[0] % targets.size()].parse({data + 1, data + size});
  } catch (const palmette::InputError&) {
    return 0;
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming)

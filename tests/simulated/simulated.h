// A simulated GPU, which torch knows as the device "simulated", with the indices 0 and 1.
//
// Its memory is main memory at addresses that the host cannot read. Each operation runs the CPU's kernel, refuses what
// CUDA would, and counts what would take time there. Palmette's own kernels run from their CUDA source. It can show
// neither races nor speed.
//
// PALMETTE_SIMULATED_COUNTS names a file of int64 counters, to which every process adds. PALMETTE_SIMULATED_MEMORY is
// each device's bytes. PALMETTE_SIMULATED_BROKEN makes the kernels do nothing.
#pragma once

#include <cstdint>
#include <functional>

namespace palmette::simulated {

/// tests/support/devices.py has the same list.
enum Counter : uint8_t {
  kLaunches,  ///< Of operations, kernels and graphs.
  kWaits,     ///< For the device's queue.
  kUploadedBytes,
  kDownloadedBytes,
  kReplays,
  kOwnKernels,
  kFloat32Products,
  kUnfusedAttention,  ///< Calls that FlashAttention would not take.
  kPackedAttention,   ///< Forward calls of FlashAttention on packed sequences.
  kCollectives,
  kOnFirstDevice,
  kOnSecondDevice,
  kCounters
};

void count(Counter counter, int64_t amount = 1);

/// Counts a launch, and adds it to the graph that is being captured, if any.
void launched(int device, const std::function<void()>& again);

/// The top byte of an address on a device, which makes it one that the processor refuses.
constexpr uintptr_t tag_of(int device) { return uintptr_t{0x5AU + static_cast<unsigned>(device)} << 56; }
inline constexpr uintptr_t kTagBits = uintptr_t{0xFF} << 56;

int current_device();

}  // namespace palmette::simulated

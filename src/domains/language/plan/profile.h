// Times one layer of each kind, with random weights.
#pragma once

#include "domains/language/plan/workload.h"

namespace palmette::language {

/// The conditions of a timing.
struct Trial {
  int slices = 1;
  int64_t samples = 1;
  at::ScalarType type = at::kFloat;
  at::Device device = at::kCPU;
  double seconds = 0.3;  ///< It goes on for about this long, but at least twice.
  int64_t blocks = 1;    ///< With several, each finds the caches as cold as in a real pass.
};

/// Times the forward and backward passes, without the messages between slices.
ByKind<LayerTime> time_passes(const Workload& workload, const Trial& trial);
/// Convert the times to a list of numbers, and back.
std::vector<double> flattened(const ByKind<LayerTime>& times);
ByKind<LayerTime> unflattened(const double* seconds);

/// Times clipping and the optimizer's step, on whole layers.
ByKind<double> time_updates(const Workload& workload, const std::string& optimizer, const Options& options,
                            const Trial& trial);
/// Measures the device's rates on a large product and a large sum.
Rates time_device(const Trial& trial);

}  // namespace palmette::language

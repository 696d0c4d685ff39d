// Rounding with error feedback. A warp takes an output, and each lane some of its trials.
#pragma once

#include <cfloat>

#include "backend/cuda/loops-inl.h"

namespace palmette::gpu {
namespace {

PALMETTE_DEVICE float nearest_level(const GroupRounding& g, float value) {
  const float low = element<float>(g.levels, 0), high = element<float>(g.levels, g.level_count - 1);
  if (high - low == static_cast<float>(g.level_count - 1)) return Least()(Most()(rintf(value), low), high);
  float nearest = low;
  for (int64_t i = 1; i < g.level_count; ++i) {
    const float level = element<float>(g.levels, i);
    if (2 * value > element<float>(g.levels, i - 1) + level) nearest = level;
  }
  return nearest;
}

/// Returns the loss of one trial, and writes its levels if it `is_best`.
PALMETTE_DEVICE float sweep_group(const GroupRounding& g, int64_t output, int64_t trial, bool is_best) {
  float* const errors = shared_memory<float>() + lane_index();  // They are kWarp apart.
  const float scale = element<float>(g.scales, trial * g.outputs + output),
              offset = element<float>(g.offsets, trial * g.outputs + output);
  const float inverse = fabsf(scale) < FLT_MIN ? 0 : 1 / scale;
  float loss = 0;
  for (int64_t j = 0; j < g.inputs; ++j) {
    const int64_t place = j * g.outputs + output;
    float wanted = element<float>(g.weights, place);
    for (int64_t i = 0; i < j; ++i) wanted -= element<float>(g.feedback, j * g.inputs + i) * errors[i * kWarp];
    const float kept = given(g.kept) ? element<float>(g.kept, place) : 1;
    const float level = nearest_level(g, (wanted - offset) * inverse * kept);
    const float error = errors[j * kWarp] = wanted - (level * scale + offset);
    loss += element<float>(g.costs, j) * error * error;
    if (is_best) element<float>(g.rounded, place) = level;
  }
  return loss;
}

PALMETTE_KERNEL void round_group_kernel(GroupRounding g) {
  const int64_t output = block_across();
  float least = INFINITY;
  int best = 0;
  for (int trial = lane_index(); trial < g.trials; trial += kWarp) {
    const float loss = sweep_group(g, output, trial, false);
    best = loss < least ? trial : best;
    least = Least()(least, loss);
  }
  best = over_warp(least == over_warp(least, Least()) ? best : INT32_MAX, Least());
  if (lane_index() > 0) return;
  sweep_group(g, output, best, true);
  element<float>(g.chosen, output) = static_cast<float>(best);
}

void round_group(const Queue& queue, const GroupRounding& g) {
  launch(round_group_kernel, queue, {g.outputs, 1, kWarp, g.inputs * kWarp * int64_t{sizeof(float)}}, g);
}

}  // namespace
}  // namespace palmette::gpu

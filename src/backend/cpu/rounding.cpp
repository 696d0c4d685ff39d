#include "backend/cpu/rounding.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "backend/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/rounding.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "backend/cpu/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace palmette::kernels::HWY_NAMESPACE {
namespace {

using Floats = hn::Vec<Tag>;
template <size_t kCount>
using Several = std::array<Floats, kCount>;

/// Moves each value to its nearest level.
template <size_t kCount>
HWY_INLINE void snap(const RoundedGroup& g, Several<kCount>& values) {
  const Tag d;
  const float low = g.levels[0], high = g.levels[g.level_count - 1];
  if (high - low == static_cast<float>(g.level_count - 1)) {
    for (Floats& v : values) v = hn::Min(hn::Max(hn::Round(v), hn::Set(d, low)), hn::Set(d, high));
    return;
  }
  const Several<kCount> given = values;
  values.fill(hn::Set(d, low));
  for (int64_t i = 1; i < g.level_count; ++i) {
    const auto level = hn::Set(d, g.levels[i]), middle = hn::Set(d, (g.levels[i - 1] + g.levels[i]) / 2);
    HWY_UNROLL(4)
    for (size_t t = 0; t < kCount; ++t) values[t] = hn::IfThenElse(hn::Gt(given[t], middle), level, values[t]);
  }
}

/// Runs some trials side by side for one vector of outputs, and returns their losses. A single one stores its levels.
template <size_t kCount>
HWY_INLINE Several<kCount> sweep(const RoundedGroup& g, int64_t first, size_t count, const Several<kCount>& scales,
                                 const Several<kCount>& offsets) {
  const Tag d;
  std::array<Several<kCount>, kLongestRoundedGroup> errors;
  Several<kCount> inverses, losses;
  losses.fill(hn::Zero(d));
  for (size_t t = 0; t < kCount; ++t)
    inverses[t] =
        hn::IfThenZeroElse(hn::Lt(hn::Abs(scales[t]), hn::Set(d, FLT_MIN)), hn::Div(hn::Set(d, 1), scales[t]));
  for (int64_t j = 0; j < g.inputs; ++j) {
    Several<kCount> wanted, levels;
    wanted.fill(load(g.weights + j * g.outputs + first, count));
    for (int64_t i = 0; i < j; ++i) {
      const auto share = hn::Set(d, g.feedback[j * g.inputs + i]);
      HWY_UNROLL(4)
      for (size_t t = 0; t < kCount; ++t) wanted[t] = hn::NegMulAdd(share, errors[i][t], wanted[t]);
    }
    const auto kept = g.kept != nullptr ? load(g.kept + j * g.outputs + first, count) : hn::Set(d, 1);
    for (size_t t = 0; t < kCount; ++t) levels[t] = hn::Mul(hn::Mul(hn::Sub(wanted[t], offsets[t]), inverses[t]), kept);
    snap(g, levels);
    for (size_t t = 0; t < kCount; ++t) {
      const auto error = errors[j][t] = hn::Sub(wanted[t], hn::MulAdd(levels[t], scales[t], offsets[t]));
      losses[t] = hn::MulAdd(hn::Mul(error, hn::Set(d, g.costs[j])), error, losses[t]);
    }
    if constexpr (kCount == 1) store(levels[0], g.rounded + j * g.outputs + first, count);
  }
  return losses;
}

void round_vector(const RoundedGroup& g, int64_t first, size_t count) {
  constexpr int64_t kAtOnce = 4;  // So that the sums do not wait for each other.
  const Tag d;
  const auto of_trial = [&](const float* all, int64_t trial)
                            HWY_ATTR { return load(all + std::min(trial, g.trials - 1) * g.outputs + first, count); };
  Floats least = hn::Set(d, INFINITY), chosen = hn::Zero(d), scale = of_trial(g.scales, 0),
         offset = of_trial(g.offsets, 0);
  for (int64_t trial = 0; g.trials > 1 && trial < g.trials; trial += kAtOnce) {
    Several<kAtOnce> scales, offsets;
    for (int64_t t = 0; t < kAtOnce; ++t) {
      scales[t] = of_trial(g.scales, trial + t);
      offsets[t] = of_trial(g.offsets, trial + t);
    }
    const Several<kAtOnce> losses = sweep(g, first, count, scales, offsets);
    for (int64_t t = 0; t < kAtOnce; ++t) {
      const auto better = hn::Lt(losses[t], least);
      least = hn::IfThenElse(better, losses[t], least);
      chosen = hn::IfThenElse(better, hn::Set(d, static_cast<float>(trial + t)), chosen);
      scale = hn::IfThenElse(better, scales[t], scale);
      offset = hn::IfThenElse(better, offsets[t], offset);
    }
  }
  sweep<1>(g, first, count, {scale}, {offset});
  store(chosen, g.chosen + first, count);
}

void round_group_simd(const RoundedGroup& group, int64_t begin, int64_t end) {
  for (int64_t first = begin; first < end; first += kLanes)
    round_vector(group, first, static_cast<size_t>(std::min(kLanes, end - first)));
}

}  // namespace
}  // namespace palmette::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace palmette::kernels {

HWY_EXPORT(round_group_simd);

void round_group(const RoundedGroup& group, int64_t begin, int64_t end) {
  HWY_DYNAMIC_DISPATCH(round_group_simd)(group, begin, end);
}

}  // namespace palmette::kernels
#endif

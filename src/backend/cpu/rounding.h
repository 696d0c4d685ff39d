// Rounding to a grid with error feedback. The lanes run along the outputs. Every function runs on the calling thread.
#pragma once

#include <cstdint>

namespace palmette::kernels {

inline constexpr int64_t kLongestRoundedGroup = 128;

/// The inputs that share a scale. Matrices are row-major, with a column for each output.
struct RoundedGroup {
  int64_t inputs, outputs, trials;
  const float* levels;  ///< Rising. If there are over 16, they are consecutive integers.
  int64_t level_count;
  const float* feedback;  ///< [inputs, inputs]: row j has the share of each earlier input's error that j makes up for.
  const float* costs;     ///< [inputs]: the loss of a unit error.
  const float* weights;   ///< [inputs, outputs]
  const float* kept;      ///< Like the weights: 0 where the value must be zero, and otherwise 1. It may be null.
  const float* scales;    ///< [trials, outputs]
  const float* offsets;   ///< Like the scales.
  float* rounded;         ///< [inputs, outputs]: receives the levels of each output's best trial.
  float* chosen;          ///< [outputs]: receives that trial's number.
};

/// Rounds the outputs [begin, end) once for each trial, and keeps the first with the least loss.
void round_group(const RoundedGroup& group, int64_t begin, int64_t end);

}  // namespace palmette::kernels

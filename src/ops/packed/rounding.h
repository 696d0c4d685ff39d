// Rounding a group of inputs to a grid, with error feedback.
#pragma once

#include <ATen/core/Tensor.h>

namespace palmette::ops {

/// The level that is nearest to each value. The levels rise.
at::Tensor nearest_levels(const at::Tensor& values, const at::Tensor& levels);
/// Its place among the levels, as int64.
at::Tensor nearest_codes(const at::Tensor& values, const at::Tensor& levels);

/// See kernels::RoundedGroup. All are contiguous float32.
struct GroupRounding {
  at::Tensor levels, feedback, costs, weights, kept, scales, offsets;
};

struct RoundedGroup {
  at::Tensor levels;  ///< [inputs, outputs]
  at::Tensor trial;   ///< int64 [1, outputs]
};

RoundedGroup round_group(const GroupRounding& group);
RoundedGroup round_group_reference(const GroupRounding& group);

/// Packs `width` bits of each of the uint8 numbers [rows, count], from the bit `low` on. Consecutive runs of `run`
/// numbers share their bytes, with the first run in the lowest bits.
at::Tensor packed_bits(const at::Tensor& numbers, int low, int width, int64_t run);

/// Multiplies each run of 64 columns by Sylvester's Hadamard matrix over 8, which is its own inverse.
at::Tensor hadamard(const at::Tensor& rows);

}  // namespace palmette::ops

// Weights in their stored type, read as one stream. A panel holds 64 outputs: for each input in turn their values, or
// a mask and the values that it marks. So the lanes run along the outputs, and no sum crosses them. Every function runs
// on the calling thread.
#pragma once

#include <cstdint>

namespace palmette::kernels {

inline constexpr int64_t kPanelWidth = 64;

enum class ValueType : uint8_t { kFloat32, kFloat16, kBFloat16, kInt8 };

/// A position in one panel's stream of weights.
struct Panel {
  ValueType type;
  const void* values;      ///< With masks, 64 more values are readable after the last.
  const uint64_t* masks;   ///< One for each input, lowest bit first. Null if every value is stored.
  const uint16_t* scales;  ///< For int8: bfloat16, [groups of inputs][64].
  int64_t group;           ///< Inputs that share a scale.
  int64_t input = 0;       ///< The input that `values` has reached.
};

/// The most rows that multiply_panel takes: as many as have their sums in registers.
int64_t most_fused_rows();

/// Whether one instruction spreads a register of bytes by a mask (AVX-512 VBMI2).
bool spreads_bytes_natively();

/// Memory to fetch while a panel is multiplied: a line for each input, `step` bytes apart. It is never read.
struct Upcoming {
  const void* bytes;
  int64_t step;
};

/// out[rows, 64] += x[rows, inputs] times a whole panel, which is converted on the way.
void multiply_panel(const Panel& panel, const float* x, int64_t rows, int64_t inputs, float* out, Upcoming upcoming);

/// Converts the next `count` inputs and moves the panel past them. `out` is [64 / strip][count][strip], aligned to 64
/// bytes; `strip` is 64 or packed_strip().
void expand_panel(Panel& panel, int64_t count, int64_t strip, float* out);

}  // namespace palmette::kernels

// Products with weights of 2 to 6 bits, in integers. docs/guides/packing.md gives the layout. Every function runs on
// the calling thread.
#pragma once

#include <cstdint>

namespace palmette::kernels {

inline constexpr int64_t kCodedGroup = 64;  ///< The inputs that are rotated together, and share a scale.
inline constexpr int64_t kCodedStrip = 16;  ///< The outputs of a strip.
/// The kernels add this to each level, which makes it a number of six bits. Four products with bytes then fit in 16.
inline constexpr int kLevelBias = 32;

/// One group of one row of inputs, rounded.
struct CodedInputs {
  int8_t values[kCodedGroup];  // NOLINT(modernize-avoid-c-arrays)
  float step;
  int32_t start;  ///< What the sum of products starts from, to undo the levels' bias.
};

/// Rounds a group of inputs. Unless `scales` is null, it first multiplies them by those and rotates them.
void code_inputs(const float* x, const float* scales, CodedInputs& out);

struct CodedStrip {
  int bits;  ///< From 2 to 6, or 8 for the biased levels themselves.
  int64_t groups;
  const uint8_t* codes;   ///< [groups, 128 bits]
  const int8_t* steps;    ///< [groups, 16]
  const uint8_t* levels;  ///< 16 biased levels, for up to 4 bits.
};

/// Writes the strip's biased levels, as the codes of a strip of 8 bits.
void expand_strip(const CodedStrip& strip, uint8_t* out);

/// Writes a line of 64 biased levels for each mask: the next of `kept` where it has a bit, and elsewhere that of zero.
/// It may read 64 bytes beyond the last that it takes.
void spread_levels(const uint8_t* kept, const uint64_t* masks, int64_t lines, uint8_t* out);

/// out[rows, 16] = x[rows, groups] times the strip, without its outputs' scales.
void multiply_strip(const CodedStrip& strip, const CodedInputs* x, int64_t rows, float* out);

}  // namespace palmette::kernels

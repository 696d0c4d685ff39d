// The parts of a PanelMatrix whose weights are codes of 2 to 6 bits. docs/guides/packing.md gives the layout.
#pragma once

#include <vector>

#include "backend/cpu/coded.h"
#include "ops/packed/panel_matrix.h"

namespace palmette::ops {

/// A matrix before its codes are packed. Its weights are scales steps levels[codes]. With input scales, that is then
/// multiplied by H and by those. The tensors have their inputs padded to a multiple of 64, and are on the CPU.
struct CodedWeights {
  int64_t inputs;    ///< Without the padding.
  at::Tensor codes;  ///< uint8 [outputs, inputs]
  /// 2^bits rising integers from -32 to 31. Over 16 are consecutive, and their middle is 0. With masks, 4, 8 or 16 may
  /// have a 0 among them besides.
  at::Tensor levels;
  at::Tensor steps;         ///< int8 [outputs, inputs / 64]
  at::Tensor scales;        ///< [outputs, 1]
  at::Tensor input_scales;  ///< [inputs], or undefined.
  int64_t room = 0;         ///< If not 0, masks stand for the zeros, and there is room for so many other codes.
  at::Tensor leading;       ///< Codes of 6 bits for some whole panels of outputs before those of `codes`, or undefined.
};

inline constexpr int kLeadingBits = 6;

PanelMatrix pack_codes(const CodedWeights& weights);
/// The size of the parts that pack_codes gives: with input scales, or if there is a `room`, with masks instead.
/// `leading` of the outputs have the wider codes.
int64_t coded_bytes(int bits, int64_t outputs, int64_t inputs, int64_t room = 0, int64_t leading = 0);

/// Refuses parts that disagree.
void check_codes(const PanelMatrix::Parts& parts);
int code_bits(const PanelMatrix::Parts& parts);
/// The outputs [begin, end), in float32.
at::Tensor unpack_codes(const PanelMatrix::Parts& parts, int64_t begin, int64_t end);

/// The same weights without their masks. Zero is then one more level, which may take one more bit.
PanelMatrix spread_codes(const PanelMatrix::Parts& parts);
/// The size of that matrix.
int64_t spread_code_bytes(const PanelMatrix::Parts& parts);

/// Contiguous float32 rows as a matrix's codes take them: each group is rounded to 8 bits, after any rotation.
void code_rows(const PanelMatrix::Parts& parts, const float* x, int64_t rows, std::vector<kernels::CodedInputs>& coded);

inline constexpr int64_t kMostCodedRows = 128;  ///< So many stay in the L2 cache.

/// Writes one panel's 64 outputs of x W^T + bias, for some coded rows. `bias` may be null.
void multiply_codes(const PanelMatrix::Parts& parts, int64_t panel, const kernels::CodedInputs* x, int64_t rows,
                    const float* bias, float* out);

}  // namespace palmette::ops

// The parts of a PanelMatrix whose weights are codes of 2 to 6 bits. docs/guides/packing.md gives the layout.
#pragma once

#include "ops/packed/panel_matrix.h"

namespace palmette::ops {

/// A matrix before its codes are packed. Its weights are (scales steps levels[codes]) H, times the input scales. The
/// tensors have their inputs padded to a multiple of 64, and are on the CPU.
struct CodedWeights {
  int64_t inputs;           ///< Without the padding.
  at::Tensor codes;         ///< uint8 [outputs, inputs]
  at::Tensor levels;        ///< [2^bits] integers from -32 to 31. Over 16 are consecutive, and their middle is 0.
  at::Tensor steps;         ///< int8 [outputs, inputs / 64]
  at::Tensor scales;        ///< [outputs, 1]
  at::Tensor input_scales;  ///< [inputs]
};

PanelMatrix pack_codes(const CodedWeights& weights);
/// The size of the parts that pack_codes gives.
int64_t coded_bytes(int bits, int64_t outputs, int64_t inputs);

/// Refuses parts that disagree.
void check_codes(const PanelMatrix::Parts& parts);
/// The outputs [begin, end), in float32.
at::Tensor unpack_codes(const PanelMatrix::Parts& parts, int64_t begin, int64_t end);
/// out = x W^T + bias, for contiguous float32 rows, each of whose groups is rounded to 8 bits after its rotation.
void multiply_codes(const PanelMatrix::Parts& parts, const at::Tensor& x, const at::Tensor& bias,
                    const at::Tensor& out);

}  // namespace palmette::ops

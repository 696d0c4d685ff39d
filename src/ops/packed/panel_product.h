// x W^T + bias for a packed W and CPU floats x [rows, inputs]. The twin is at::linear on W.unpack().
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "ops/choice.h"
#include "ops/packed/panel_matrix.h"

namespace palmette::ops {

/// Returns x W^T + bias; `bias` may be undefined. The kernel is kFused, kDense or kSparse; by default it is chosen.
at::Tensor multiply(const at::Tensor& x, const PanelMatrix& weight, const at::Tensor& bias,
                    std::optional<Kernel> kernel = std::nullopt);

/// A matrix and its bias, which may be null.
struct RowLayer {
  const PanelMatrix* weight;
  const float* bias;
};

/// Multiplies one row by some layers, and writes their outputs one after another. The threads start only once.
void multiply_row(const float* x, std::span<const RowLayer> layers, float* out);

}  // namespace palmette::ops

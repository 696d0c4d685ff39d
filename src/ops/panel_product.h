// x W^T + bias for a packed W and CPU floats x [rows, inputs]. The twin is at::linear on W.unpack().
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/panel_matrix.h"

namespace palmette::ops {

enum class PanelKernel : uint8_t {
  kFused,   ///< Converts the weights in registers, once for every few rows: bound by memory.
  kDense,   ///< Converts a block at a time for the dense product.
  kSparse,  ///< Lists the stored weights for the product that skips zeros, 128 rows at a time.
};

/// By a model of their costs rather than by timing, so that a run rounds the same way every time.
PanelKernel fastest_kernel(const PanelMatrix& weight, int64_t rows);

/// `bias` may be undefined.
at::Tensor multiply(const at::Tensor& x, const PanelMatrix& weight, const at::Tensor& bias);
at::Tensor multiply(const at::Tensor& x, const PanelMatrix& weight, const at::Tensor& bias, PanelKernel kernel);

}  // namespace palmette::ops

// All the kernels. A file that has defined the thin layer includes this, as kernels.cu does.
#pragma once

#include "backend/cuda/attention-inl.h"
#include "backend/cuda/layers-inl.h"
#include "backend/cuda/masks-inl.h"
#include "backend/cuda/products-inl.h"
#include "backend/cuda/rounding-inl.h"
#include "backend/cuda/swaps-inl.h"
#include "backend/cuda/updates-inl.h"

namespace palmette::gpu {

const Kernels& kernels() {
  static constexpr Kernels kTable{.shared_bytes = shared_bytes,
                                  .norm = norm,
                                  .norm_backward = norm_backward,
                                  .rotate = rotate,
                                  .gate = gate,
                                  .softmax_loss = softmax_loss,
                                  .adamw = adamw,
                                  .select = select,
                                  .compensate = compensate,
                                  .swap = swap,
                                  .round_group = round_group,
                                  .multiply_rows = multiply_rows,
                                  .multiply_codes = multiply_codes,
                                  .expand = expand,
                                  .attend_next = attend_next};
  return kTable;
}

}  // namespace palmette::gpu

// A sparse matrix as a GPU reads it. gpu::Packet gives the layout.
#pragma once

#include <ATen/core/Tensor.h>

namespace palmette::ops {

/// The parts that gpu::Matrix has by these names.
struct RowPackets {
  static constexpr int64_t kMostInputs = 65504;  ///< A packet has 16 bits for its start.

  at::Tensor values, gaps, starts;
};

/// Packs the entries of a contiguous CPU matrix that have any bit set.
RowPackets pack_rows(const at::Tensor& rows);

/// About the size of that, if a share `density` of the entries are scattered at random.
int64_t packet_bytes(int64_t outputs, int64_t inputs, double density, int64_t value_bytes);

}  // namespace palmette::ops

// float32 matrix products. The right factor is packed once into the order in which the inner loop reads it; the left
// factor is read in place. Every function runs on the calling thread.
#pragma once

#include <cstdint>

namespace palmette::kernels {

inline constexpr int64_t kTileRows = 6;       ///< Rows of the register tile.
inline constexpr int64_t kTileColumns = 192;  ///< With kDepthBlock, the part of B that stays in the L2 cache.
inline constexpr int64_t kDepthBlock = 256;

/// A [depth, columns] matrix stored as [depth block][panel][depth][panel columns], zero padded to whole panels.
struct Packed {
  float* data;  ///< packed_size() floats, aligned to 64 bytes.
  int64_t depth;
  int64_t columns;
};

int64_t packed_size(int64_t depth, int64_t columns);

/// Packs columns [begin, end) of B, where B[k, n] = source[k * depth_stride + n * column_stride] and one of the strides
/// is 1. `begin` is a multiple of kTileColumns.
void pack(const float* source, int64_t depth_stride, int64_t column_stride, int64_t begin, int64_t end,
          const Packed& packed);

/// C[:, begin:end] = alpha A B[:depth, begin:end] + (C, or bias, or 0), for row-major A and C.
struct GemmTile {
  const float* a;
  int64_t a_stride;
  Packed b;
  float* c;
  int64_t c_stride;
  int64_t rows;
  int64_t depth;
  int64_t begin;  ///< A multiple of kTileColumns.
  int64_t end;
  float alpha = 1;
  bool accumulate = false;
  const float* bias = nullptr;
  int64_t diagonal = INT32_MAX;  ///< Entries with column > row + diagonal may be left as they are.
};

void gemm(const GemmTile& tile);

/// target[j, i] = source[i, j] for a [rows, columns] source.
void transpose(const float* source, int64_t source_stride, int64_t rows, int64_t columns, float* target,
               int64_t target_stride);

}  // namespace palmette::kernels

#include "kernels/gemm.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace palmette::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;
constexpr int64_t kLanes = hn::MaxLanes(Tag());

// Six rows of accumulators, one row of B and one broadcast fill the register file.
constexpr int64_t kVectors = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr int64_t kPanel = kVectors * kLanes;
constexpr int64_t kFewRows = 72;  // Up to here a product is bound by reading B from memory.

int64_t padded(int64_t columns) { return (columns + kPanel - 1) / kPanel * kPanel; }

int64_t packed_size_simd(int64_t depth, int64_t columns) { return depth * padded(columns); }

float* panel_at(const Packed& b, int64_t first_depth, int64_t column) {
  return b.data + first_depth * padded(b.columns) + column * std::min(kDepthBlock, b.depth - first_depth);
}

HWY_INLINE void transpose_4x4(const float* source, int64_t source_stride, float* target, int64_t target_stride) {
  const hn::FixedTag<float, 4> d;
  const auto r0 = hn::LoadU(d, source);
  const auto r1 = hn::LoadU(d, source + source_stride);
  const auto r2 = hn::LoadU(d, source + 2 * source_stride);
  const auto r3 = hn::LoadU(d, source + 3 * source_stride);
  const auto low02 = hn::InterleaveLower(d, r0, r2);
  const auto low13 = hn::InterleaveLower(d, r1, r3);
  const auto high02 = hn::InterleaveUpper(d, r0, r2);
  const auto high13 = hn::InterleaveUpper(d, r1, r3);
  hn::StoreU(hn::InterleaveLower(d, low02, low13), d, target);
  hn::StoreU(hn::InterleaveUpper(d, low02, low13), d, target + target_stride);
  hn::StoreU(hn::InterleaveLower(d, high02, high13), d, target + 2 * target_stride);
  hn::StoreU(hn::InterleaveUpper(d, high02, high13), d, target + 3 * target_stride);
}

void transpose_simd(const float* source, int64_t source_stride, int64_t rows, int64_t columns, float* target,
                    int64_t target_stride) {
  constexpr int64_t kStrip = 16;  // One cache line of the target.
  const int64_t whole_rows = rows / 4 * 4;
  const int64_t whole_columns = columns / 4 * 4;
  for (int64_t strip = 0; strip < whole_rows; strip += kStrip) {
    for (int64_t j = 0; j < whole_columns; j += 4) {
      for (int64_t i = strip; i < std::min(strip + kStrip, whole_rows); i += 4) {
        transpose_4x4(source + i * source_stride + j, source_stride, target + j * target_stride + i, target_stride);
      }
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j) {
      target[j * target_stride + i] = source[i * source_stride + j];
    }
  }
}

void pack_simd(const float* source, int64_t depth_stride, int64_t column_stride, int64_t begin, int64_t end,
               const Packed& packed) {
  constexpr int64_t kStrip = 8;  // Rows of a row-major source that are read side by side.
  const Tag d;
  for (int64_t first = 0; first < packed.depth; first += kDepthBlock) {
    const int64_t depth = std::min(kDepthBlock, packed.depth - first);
    const int64_t strip = column_stride == 1 ? kStrip : depth;
    for (int64_t k = 0; k < depth; k += strip) {
      const int64_t height = std::min(strip, depth - k);
      for (int64_t column = begin; column < end; column += kPanel) {
        const int64_t width = std::min(kPanel, end - column);
        const float* from = source + (first + k) * depth_stride + column * column_stride;
        float* to = panel_at(packed, first, column) + k * kPanel;
        if (width < kPanel) std::fill_n(to, height * kPanel, 0.0F);
        if (column_stride != 1) {
          transpose_simd(from, column_stride, width, height, to, kPanel);
          continue;
        }
        for (int64_t i = 0; i < height; ++i, from += depth_stride, to += kPanel) {
          if (width < kPanel) {
            std::copy_n(from, width, to);
          } else {
            for (int64_t j = 0; j < kPanel; j += kLanes) hn::Store(hn::LoadU(d, from + j), d, to + j);
          }
        }
      }
    }
  }
}

/// One register tile: c = alpha a b + base.
struct Micro {
  const float* a;
  int64_t a_stride;
  const float* b;
  int64_t depth;
  float* c;
  int64_t c_stride;
  int64_t width;
  float alpha;
  const float* base;  ///< Null for zero.
  int64_t base_stride;
  const float* ahead;  ///< Prefetched during the loop, ahead_step floats at a time.
  int64_t ahead_step;
};

template <int kRows, bool kPrefetch>
HWY_NOINLINE void multiply_micro(const Micro& m) {
  const Tag d;
  std::array<std::array<hn::Vec<Tag>, kVectors>, kRows> sums;
  HWY_UNROLL(6)
  for (int i = 0; i < kRows; ++i) {
    sums[i].fill(hn::Zero(d));
    for (int64_t j = 0; j < kPanel; j += 16) __builtin_prefetch(m.c + i * m.c_stride + j);
  }
  const float* b = m.b;
  HWY_UNROLL(4)
  for (int64_t k = 0; k < m.depth; ++k, b += kPanel) {
    if constexpr (kPrefetch) __builtin_prefetch(m.ahead + k * m.ahead_step, 0, 2);
    HWY_UNROLL(6)
    for (int i = 0; i < kRows; ++i) {
      const auto a = hn::Set(d, m.a[i * m.a_stride + k]);
      HWY_UNROLL(4)
      for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::MulAdd(a, hn::Load(d, b + j * kLanes), sums[i][j]);
    }
  }
  const auto alpha = hn::Set(d, m.alpha);
  HWY_UNROLL(6)
  for (int i = 0; i < kRows; ++i) {
    HWY_UNROLL(4)
    for (int j = 0; j < kVectors; ++j) {
      const int64_t offset = j * kLanes;
      float* c = m.c + i * m.c_stride + offset;
      if (HWY_LIKELY(offset + kLanes <= m.width)) {
        const auto base = m.base != nullptr ? hn::LoadU(d, m.base + i * m.base_stride + offset) : hn::Zero(d);
        hn::StoreU(hn::MulAdd(sums[i][j], alpha, base), d, c);
      } else if (offset < m.width) {
        const auto count = static_cast<size_t>(m.width - offset);
        const auto base = m.base != nullptr ? hn::LoadN(d, m.base + i * m.base_stride + offset, count) : hn::Zero(d);
        hn::StoreN(hn::MulAdd(sums[i][j], alpha, base), d, c, count);
      }
    }
  }
}

template <bool kPrefetch>
HWY_INLINE void multiply_at(const GemmTile& t, int64_t row, int64_t first_depth, int64_t column) {
  constexpr std::array kByRows = {&multiply_micro<1, kPrefetch>, &multiply_micro<2, kPrefetch>,
                                  &multiply_micro<3, kPrefetch>, &multiply_micro<4, kPrefetch>,
                                  &multiply_micro<5, kPrefetch>, &multiply_micro<6, kPrefetch>};
  const int64_t rows = std::min(kTileRows, t.rows - row);
  if (column >= row + rows + t.diagonal) return;
  Micro m{.a = t.a + row * t.a_stride + first_depth,
          .a_stride = t.a_stride,
          .b = panel_at(t.b, first_depth, column),
          .depth = std::min(kDepthBlock, t.depth - first_depth),
          .c = t.c + row * t.c_stride + column,
          .c_stride = t.c_stride,
          .width = t.end - column,
          .alpha = t.alpha};
  if (t.accumulate || first_depth > 0) {
    m.base = m.c;
    m.base_stride = t.c_stride;
  } else if (t.bias != nullptr) {
    m.base = t.bias + column;
  }
  if constexpr (kPrefetch) {  // Each pass over this panel fetches its share of the next one.
    const int64_t passes = (t.rows + kTileRows - 1) / kTileRows;
    m.ahead_step = (kPanel + passes - 1) / passes;
    m.ahead = m.b + m.depth * (kPanel + m.ahead_step * (row / kTileRows));
  }
  kByRows[rows - 1](m);
}

void gemm_simd(const GemmTile& t) {
  for (int64_t k = 0; k < t.depth; k += kDepthBlock) {
    if (t.rows <= kFewRows) {
      for (int64_t column = t.begin; column < t.end; column += kPanel) {
        for (int64_t row = 0; row < t.rows; row += kTileRows) multiply_at<true>(t, row, k, column);
      }
    } else {
      for (int64_t row = 0; row < t.rows; row += kTileRows) {
        for (int64_t column = t.begin; column < t.end; column += kPanel) multiply_at<false>(t, row, k, column);
      }
    }
  }
}

}  // namespace
}  // namespace palmette::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace palmette::kernels {

HWY_EXPORT(packed_size_simd);
HWY_EXPORT(pack_simd);
HWY_EXPORT(gemm_simd);
HWY_EXPORT(transpose_simd);

int64_t packed_size(int64_t depth, int64_t columns) { return HWY_DYNAMIC_DISPATCH(packed_size_simd)(depth, columns); }

void pack(const float* source, int64_t depth_stride, int64_t column_stride, int64_t begin, int64_t end,
          const Packed& packed) {
  HWY_DYNAMIC_DISPATCH(pack_simd)(source, depth_stride, column_stride, begin, end, packed);
}

void gemm(const GemmTile& tile) { HWY_DYNAMIC_DISPATCH(gemm_simd)(tile); }

void transpose(const float* source, int64_t source_stride, int64_t rows, int64_t columns, float* target,
               int64_t target_stride) {
  HWY_DYNAMIC_DISPATCH(transpose_simd)(source, source_stride, rows, columns, target, target_stride);
}

}  // namespace palmette::kernels
#endif

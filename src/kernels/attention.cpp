#include "kernels/attention.h"

#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/exponential.h"
#include "kernels/gemm.h"
#include "kernels/vector.h"

namespace palmette::kernels {
namespace {

constexpr int64_t kQueryBlock = 4 * kTileRows;  // Small, since half of the block on the diagonal is wasted.

void attend_last(const AttentionHead& h) {
  const int64_t first = std::max<int64_t>(0, h.keys - h.window);
  const int64_t count = h.keys - first;
  thread_local std::vector<float> scores;
  thread_local std::vector<ScaledRow> values;
  scores.resize(count);
  values.resize(count);
  dot_rows(h.q, h.k + first * h.k_stride, h.k_stride, count, h.width, h.scale, scores.data());
  const float normaliser = 1 / exponentiate(scores.data(), count).sum;
  for (int64_t i = 0; i < count; ++i)
    values[i] = {.values = h.v + (first + i) * h.v_stride, .scale = scores[i] * normaliser};
  std::fill_n(h.out, h.width, 0.0F);
  add_rows(values, h.width, h.out);
}

void attend_many(const AttentionHead& h) {
  thread_local hwy::AlignedVector<float> key_store;
  thread_local hwy::AlignedVector<float> value_store;
  thread_local std::vector<float> scores;
  key_store.resize(packed_size(h.width, h.keys));
  value_store.resize(packed_size(h.keys, h.width));
  const int64_t stride = h.keys + 16;  // Keeps the rows out of each other's cache sets.
  scores.resize(kQueryBlock * stride);
  const Packed keys{.data = key_store.data(), .depth = h.width, .columns = h.keys};
  const Packed values{.data = value_store.data(), .depth = h.keys, .columns = h.width};
  pack(h.k, 1, h.k_stride, 0, h.keys, keys);
  pack(h.v, h.v_stride, 1, 0, h.width, values);

  for (int64_t query = 0; query < h.queries; query += kQueryBlock) {
    const int64_t rows = std::min(kQueryBlock, h.queries - query);
    const int64_t position = h.keys - h.queries + query;
    const int64_t visible = position + rows;
    gemm({.a = h.q + query * h.q_stride,
          .a_stride = h.q_stride,
          .b = keys,
          .c = scores.data(),
          .c_stride = stride,
          .rows = rows,
          .depth = h.width,
          .begin = 0,
          .end = visible,
          .alpha = h.scale});
    std::array<float, kQueryBlock> sums{};
    for (int64_t i = 0; i < rows; ++i) {
      float* row = scores.data() + i * stride;
      const int64_t end = position + i + 1;
      const int64_t begin = std::max<int64_t>(0, end - h.window);
      std::fill(row, row + begin, 0.0F);
      sums[i] = exponentiate(row + begin, end - begin).sum;
      std::fill(row + end, row + visible, 0.0F);
    }
    float* out = h.out + query * h.out_stride;
    gemm({.a = scores.data(),
          .a_stride = stride,
          .b = values,
          .c = out,
          .c_stride = h.out_stride,
          .rows = rows,
          .depth = visible,
          .begin = 0,
          .end = h.width});
    for (int64_t i = 0; i < rows; ++i) {
      const float normaliser = 1 / sums[i];
      for (int64_t j = 0; j < h.width; ++j) out[i * h.out_stride + j] *= normaliser;
    }
  }
}

}  // namespace

void attend(const AttentionHead& head) { head.queries == 1 ? attend_last(head) : attend_many(head); }

}  // namespace palmette::kernels

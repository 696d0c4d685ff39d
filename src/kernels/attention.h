#pragma once

#include <cstdint>

namespace palmette::kernels {

/// One head of causal attention. The queries are the last `queries` of the `keys` positions. Strides are between
/// positions; the `width` channels of a position are contiguous.
struct AttentionHead {
  const float* q;
  int64_t q_stride;
  const float* k;
  int64_t k_stride;
  const float* v;
  int64_t v_stride;
  float* out;
  int64_t out_stride;
  int64_t queries;
  int64_t keys;
  int64_t width;
  int64_t window;  ///< A query sees this many keys, its own included.
  float scale;
};

void attend(const AttentionHead& head);

}  // namespace palmette::kernels

// Attention for one more token of each of some sequences on a device. Their positions are a tensor there, so that a
// graph can be replayed at any of them.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace palmette::ops {

struct NextTokens {
  /// Contiguous [batch, key heads, capacity, width]. Its unused places must hold finite values.
  struct Cache {
    at::Tensor keys, values;
  };

  std::vector<Cache> caches;  ///< They share out the rows in order, and receive their keys and values.
  at::Tensor positions;       ///< int64 [rows]. Those of one cache are equal.
  at::Tensor frequencies;     ///< Of RoPE, which turns the first channels of q and k. It may be undefined.
  double rotary_scale = 1;
  double scale;
  int64_t window;
  double cap = 0;
};

/// As ops::attention for q [rows, 1, heads, width], and for k and v with their key heads. The result has the type of q.
at::Tensor attend_next(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const NextTokens& next);
/// It attends to each whole cache under a mask.
at::Tensor attend_next_reference(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const NextTokens& next);

}  // namespace palmette::ops

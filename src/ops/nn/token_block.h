// One token's way through a transformer's block on the CPU, without tensors between its steps. In a small model,
// dispatching the fifty operations of a block would take as long as reading its weights.
#pragma once

#include <optional>
#include <vector>

#include "ops/nn/layers.h"
#include "ops/packed/panel_product.h"

namespace palmette::ops {

/// What a half of a block does around its own work: x += scale out_norm(last(work(first(norm(x))))).
struct TokenHalf {
  std::optional<Norm> norm, out_norm;  ///< Plain ones.
  std::vector<RowLayer> first;
  RowLayer last;
  float scale;
};

/// Attention, whose first layers give the queries, the keys and the values in turn.
struct TokenAttention {
  /// Where a token stands in its sequence.
  struct Place {
    const at::Tensor &keys, &values;  ///< [1, key heads, capacity, width]. They receive the token's own.
    int64_t position;
    const at::Tensor &cosine, &sine;  ///< As `rotate` takes them, for a head's first channels. They may be undefined.
  };

  void add_to(const at::Tensor& x, const Place& place) const;

  TokenHalf half;
  std::optional<Norm> query_norm, key_norm;  ///< Of runs as long as their weights.
  int64_t heads, window;
  float scale;
};

/// An MLP. If its first layers give twice the inputs of its last, it is gated.
struct TokenMlp {
  void add_to(const at::Tensor& x) const;

  TokenHalf half;
  Activation activation;
};

}  // namespace palmette::ops

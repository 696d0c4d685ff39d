#pragma once

#include "domains/language/model/block.h"
#include "ops/nn/token_block.h"

namespace palmette::language {

/// Block::forward for one more token of one sequence, through ops::TokenAttention and ops::TokenMlp.
class TokenPass {
 public:
  /// Whether it can run a block that was loaded for decoding.
  static bool takes(const Block& block);

  /// The block must outlive it, and stay where it is.
  explicit TokenPass(const Block& block);

  /// Returns the block's output for a contiguous x [1, 1, hidden], which it overwrites.
  [[nodiscard]] at::Tensor forward(const at::Tensor& x, const TokenPositions& place) const;

 private:
  const Block& block_;
  ops::TokenAttention attention_;
  std::optional<ops::TokenMlp> mlp_;  // A mixture of experts takes the block's own way.
};

}  // namespace palmette::language

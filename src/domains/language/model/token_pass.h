#pragma once

#include "domains/language/model/block.h"

namespace palmette::language {

/// Block::forward for one more token of one sequence. It returns the block's output for a contiguous x [1, 1, hidden],
/// which it overwrites.
using TokenPass = std::function<at::Tensor(const at::Tensor& x, const TokenPositions& place)>;

/// The pass of a block that was loaded for decoding, or none. The block must outlive it, and stay where it is. On a
/// device it takes only the positions of a replayed step.
TokenPass token_pass_of(const Block& block);

}  // namespace palmette::language

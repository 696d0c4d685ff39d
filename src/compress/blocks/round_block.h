#pragma once

#include "compress/blocks/calibrated_block.h"
#include "compress/rounding/rounder.h"

namespace palmette::compress {

/// What is done to each block.
struct RoundingRecipe {
  RoundingRecipe(RoundingChain methods, const Settings& settings, std::optional<bool> recover);

  [[nodiscard]] std::vector<std::string> active_methods() const;
  /// A Gram matrix of so many rows as the chain takes it. The fewer they are, the less is it trusted.
  [[nodiscard]] at::Tensor regularised(const at::Tensor& gram, int64_t rows) const;

  RoundingChain chain;
  std::optional<Options> aim;
};

/// Rounds each layer of a block to its grid, in the order in which they run, and advances both streams. Calls `report`
/// with the share that is done.
std::vector<RoundedMatrix> round_block(CalibratedBlock& block, const RoundingRecipe& recipe,
                                       std::span<const Grid> grids, const std::function<void(double)>& report);

}  // namespace palmette::compress

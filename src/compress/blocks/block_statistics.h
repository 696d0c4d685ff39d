#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <memory>

#include <span>
#include "compress/blocks/calibrated_block.h"
#include "core/progress.h"
#include "core/registry.h"

namespace palmette::compress {

/// What the solvers need to know of one input of a block's layers. One that never came counts as white noise.
struct InputStatistics {
  int64_t rows = 0;
  at::Tensor gram;  ///< Undefined unless it was asked for.
  at::Tensor norms;
  at::Tensor held_out;  ///< [tokens, width]: a bounded, even sample of the held-out windows. It may be undefined.
};

using BlockStatistics = std::map<size_t, InputStatistics>;

/// Gathers the statistics of some layers in one pass of the pruned stream through the block. Calls `tick` after each
/// window.
BlockStatistics gather_statistics(CalibratedBlock& block, std::span<const BlockLayer> layers, bool with_gram,
                                  const std::function<void()>& tick);

/// Each block's sparsity by OWL. `open` gives the dense blocks in turn, and each is advanced.
std::vector<double> owl_sparsities(int64_t blocks, const std::function<std::shared_ptr<CalibratedBlock>(int64_t)>& open,
                                   double sparsity, const Options& options, const EventSink& sink);

}  // namespace palmette::compress

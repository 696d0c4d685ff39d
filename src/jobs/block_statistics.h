#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <functional>

#include "io/window_file.h"
#include "jobs/prune_plan.h"
#include "models/block.h"

namespace palmette::jobs {

/// What the solvers need to know of one input of a block's linear layers.
struct InputStatistics {
  at::Tensor gram;  ///< If asked for.
  at::Tensor norms;
  at::Tensor held_out;  ///< [tokens, width]: a bounded, even sample of the held-out windows.
};

using BlockStatistics = std::array<InputStatistics, models::kBlockInputs>;

/// One pass through the block, for the inputs of the layers that the plan prunes in it. Calls `tick` after each window.
BlockStatistics gather_statistics(const PrunePlan& plan, const models::Block& block, const io::WindowFile& inputs,
                                  bool with_gram, const std::function<void()>& tick);

}  // namespace palmette::jobs

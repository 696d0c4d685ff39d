#pragma once

#include <functional>

#include "jobs/calibrated_block.h"
#include "jobs/prune_recipe.h"
#include "jobs/prune_state.h"

namespace palmette::jobs {

/// Solves a block's layers at the sparsity that the state holds for it, recovers it, rounds it to its stored types and
/// advances its streams. Adds to the state's records, and calls `report` with the share that is done.
void prune_block(CalibratedBlock& block, const PruneRecipe& recipe, PruneState& state,
                 const std::function<void(double)>& report);

}  // namespace palmette::jobs

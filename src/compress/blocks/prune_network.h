// Pruning, in place, a network that something else runs.
#pragma once

#include "compress/blocks/foreign_network.h"
#include "compress/blocks/prune_recipe.h"
#include "io/json.h"

namespace palmette::compress {

/// Prunes the network, and returns the record of the run. If it throws, the network is as it was.
io::Json prune_network(const ForeignNetwork& network, const PruneRecipe& recipe, const EventSink& sink);

}  // namespace palmette::compress

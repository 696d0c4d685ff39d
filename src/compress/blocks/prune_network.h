// Pruning, in place, a network that something else runs.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "compress/blocks/calibrated_block.h"
#include "compress/blocks/prune_recipe.h"
#include "io/json.h"

namespace palmette::compress {

/// A layer to be pruned, as views of the network's own tensors.
struct NetworkLayer {
  std::string name;
  at::Tensor weight;  ///< [outputs, inputs...]
  at::Tensor bias;    ///< May be undefined.
  size_t input;       ///< As in BlockLayer.
  bool feeds_attention;
};

/// The float32 copies that a block multiplies by while it is pruned, in the order of its layers.
using WorkingLayers = std::vector<nn::Linear>;

/// A network that the caller runs, such as a PyTorch module.
struct ForeignNetwork {
  std::vector<std::vector<NetworkLayer>> blocks;  ///< In the order in which they run.
  /// Gives a block with its windows but no `layers`. Blocks are opened in order, and block 0 starts a new pass.
  std::function<std::shared_ptr<CalibratedBlock>(int64_t index, std::shared_ptr<WorkingLayers>, bool with_dense)> open;
  /// Called at the end, while the weights can still be put back, which throwing does.
  std::function<void()> review;
  /// The device of the working layers, the statistics and the solvers. By default it is the weights' device.
  std::optional<at::Device> device;
};

/// Prunes the network, and returns the record of the run. If it throws, the network is as it was.
io::Json prune_network(const ForeignNetwork& network, const PruneRecipe& recipe, const EventSink& sink);

}  // namespace palmette::compress

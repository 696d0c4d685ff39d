#include "compress/blocks/prune_network.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "compress/blocks/block_statistics.h"
#include "compress/blocks/prune_block.h"
#include "core/require.h"

namespace palmette::compress {
namespace {

void warn_of_scarce_data(const ForeignNetwork& network, const PruneRecipe& recipe, std::vector<LayerRecord>& records,
                         const EventSink& sink) {
  std::vector<std::string> idle, singular;
  auto record = records.begin();
  for (const std::vector<NetworkLayer>& block : network.blocks) {
    for (const NetworkLayer& layer : block) {
      if (record->rows == 0) {
        idle.push_back(layer.name);
        record->notes.emplace_back("no batch reached it, so its smallest weights were dropped");
      } else if (recipe.chain.needs_gram() && record->rows < layer.weight[0].numel()) {
        singular.push_back(layer.name);
        record->notes.push_back(
            fmt::format("only {} rows of calibration for {} inputs", record->rows, layer.weight[0].numel()));
      }
      ++record;
    }
  }
  const auto warn = [&](const std::vector<std::string>& names, const char* trouble) {
    if (names.empty()) return;
    const std::string others = names.size() > 1 ? fmt::format(" and {} more", names.size() - 1) : "";
    emit(sink, Event::Kind::kWarning, fmt::format("{}{}: {}. Give more batches.", names[0], others, trouble));
  };
  warn(idle, "never reached, and so pruned by magnitude");
  warn(singular, "fewer rows of calibration than inputs, which overfits");
}

io::Json prune_blocks(const ForeignNetwork& network, const PruneRecipe& recipe, NetworkChange& change,
                      const EventSink& sink) {
  const int64_t blocks = std::ssize(network.blocks);
  const auto open = [&](int64_t index) { return network.open_block(index, false); };
  PruneState state;
  state.block_sparsities = recipe.owl ? owl_sparsities(blocks, open, recipe.pattern.sparsity, *recipe.owl, sink)
                                      : std::vector(blocks, recipe.pattern.sparsity);
  Progress progress(sink, fmt::format("pruning {} blocks", blocks), static_cast<double>(blocks));
  for (int64_t index = 0; index < blocks; ++index) {
    const std::shared_ptr<CalibratedBlock> block = network.open_block(index, recipe.recovery.has_value());
    block->on_pruned = [&] {
      for (size_t i = 0; i < block->layers.size(); ++i) {
        const NetworkLayer& layer = network.blocks[index][i];
        change.overwrite(layer.weight, block->layers[i].linear->weight());
        if (layer.bias.defined() && recipe.recovery) change.overwrite(layer.bias, block->layers[i].linear->bias());
      }
    };
    prune_block(*block, recipe, state, [&](double share) { progress.set(static_cast<double>(index) + 0.999 * share); });
    progress.set(static_cast<double>(index + 1));
  }
  warn_of_scarce_data(network, recipe, state.layers, sink);
  return {{"sparsity", share_of_zeros(state.layers)},
          {"method", fmt::to_string(fmt::join(recipe.chain.names(), "+"))},
          {"pattern", recipe.pattern.name()},
          {"layers", state.layers},
          {"recovery", state.recovery},
          {"stage_seconds", state.stage_seconds}};
}

}  // namespace

io::Json prune_network(const ForeignNetwork& network, const PruneRecipe& recipe, const EventSink& sink) {
  for (const std::vector<NetworkLayer>& block : network.blocks) {
    for (const NetworkLayer& layer : block) recipe.pattern.require_fits(layer.name, layer.weight.size(-1));
  }
  io::Json record;
  NetworkChange::make(network, [&](NetworkChange& change) { record = prune_blocks(network, recipe, change, sink); });
  return record;
}

}  // namespace palmette::compress

// Rounding, in place, the linear layers of a network that something else runs.
#pragma once

#include "compress/blocks/foreign_network.h"
#include "compress/blocks/grid_losses.h"
#include "ops/packed/panel_matrix.h"

namespace palmette::compress {

/// The bits for each weight of those layers together, or one packed type for all.
struct NetworkBudget {
  NetworkBudget(std::optional<double> bits, const std::string& type);

  /// Whether a weight [outputs, ...] would take less room as codes, which are padded to whole tiles.
  [[nodiscard]] bool shrinks(const at::Tensor& weight) const;

  std::optional<double> bits;
  const Grid* type;
};

struct RoundedLayer {
  std::string type;
  ops::PanelMatrix matrix;
};

/// Rounds the network, and returns its layers in order. If it throws, the network is as it was.
std::vector<RoundedLayer> round_network(const ForeignNetwork& network, const RoundingRecipe& recipe,
                                        const NetworkBudget& budget, const EventSink& sink);

}  // namespace palmette::compress

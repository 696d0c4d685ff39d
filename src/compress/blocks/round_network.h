// Rounding, in place, the linear layers of a network that something else runs.
#pragma once

#include "compress/blocks/foreign_network.h"
#include "compress/blocks/grid_losses.h"
#include "ops/packed/panel_matrix.h"

namespace palmette::compress {

/// One of these: the bytes of those layers together, their bits for each weight, the most KL divergence, or one packed
/// type for all.
struct NetworkBudget {
  NetworkBudget(const std::string& size, std::optional<double> bits, std::optional<double> max_kl,
                const std::string& type);

  /// Whether a weight [outputs, ...] would take less room as codes, which are padded to whole tiles.
  [[nodiscard]] bool shrinks(const at::Tensor& weight) const;

  std::optional<int64_t> size;
  std::optional<double> bits, max_kl;
  const Grid* type;
};

struct RoundedLayer {
  std::string type;
  ops::PanelMatrix matrix;
};

/// What a budget of `max_kl` needs to know.
struct NetworkDivergence {
  double positions;                 ///< Of the logits whose gradients the layers have observed.
  std::function<double()> measure;  ///< The mean KL divergence from the dense network, with the weights as they are.
};

/// Rounds the network, and returns its layers in order. If it throws, the network is as it was.
std::vector<RoundedLayer> round_network(const ForeignNetwork& network, const RoundingRecipe& recipe,
                                        const NetworkBudget& budget, const NetworkDivergence& divergence,
                                        const EventSink& sink);

}  // namespace palmette::compress

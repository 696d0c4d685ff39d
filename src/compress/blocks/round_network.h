// Rounding, in place, the linear layers of a network that something else runs.
#pragma once

#include "compress/blocks/foreign_network.h"
#include "compress/blocks/grid_losses.h"
#include "ops/packed/panel_matrix.h"

namespace palmette::compress {

/// The bits for each weight of those layers together, or one packed type for all.
struct NetworkBudget {
  NetworkBudget(std::optional<double> bits, const std::string& type);

  std::optional<double> bits;
  const Grid* type;
};

struct RoundedLayer {
  std::string type;
  ops::PanelMatrix matrix;
};

/// The gradient of a random loss at a network's output. Its square has the mean of the curvature of the KL divergence
/// for `logits` [..., classes], and otherwise that of the squared error.
at::Tensor probing_gradient(const at::Tensor& output, bool logits, uint64_t seed);

/// Rounds the network, and returns its layers in order. For a budget in bits, `seen` has what each layer has observed
/// under such gradients. If it throws, the network is as it was.
std::vector<RoundedLayer> round_network(const ForeignNetwork& network, const RoundingRecipe& recipe,
                                        const NetworkBudget& budget, const std::vector<Observations*>& seen,
                                        const EventSink& sink);

}  // namespace palmette::compress

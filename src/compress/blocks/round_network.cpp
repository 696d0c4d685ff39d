#include "compress/blocks/round_network.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <ranges>

#include "compress/blocks/knapsack.h"
#include "compress/rounding/packed_grids.h"
#include "core/require.h"

namespace palmette::compress {
namespace {

/// The loss of each grid for a layer, or none if the probes have met it too seldom.
std::vector<double> measured_losses(const NetworkLayer& layer, const Observations& seen, std::span<const Grid> grids,
                                    const RoundingRecipe& recipe) {
  constexpr int64_t kFewestRows = 16;
  if (seen.influence.empty() || at::cat(seen.influence).numel() < kFewestRows) return {};
  const auto rows = [&](const at::Tensor& indices) {
    return layer.weight.index_select(0, indices.to(layer.weight.device())).to(indices.device(), at::kFloat);
  };
  std::vector<double> losses = grid_losses(seen.sensitivity(1, rows), grids, recipe);
  if (!std::isfinite(losses[0]))
    throw RunError(fmt::format("the inputs or gradients of {} are not finite", layer.name));
  return losses;
}

/// Each layer's grid. One that was not measured is taken to lose as much for each weight as the others do at 2 bits,
/// and a quarter of that with each further bit.
std::vector<Grid> grids_within(double bits, const ForeignNetwork& network, const RoundingRecipe& recipe,
                               const std::vector<Observations*>& seen, const EventSink& sink) {
  std::vector<at::Tensor> weights;
  std::vector<std::vector<Grid>> grids;
  std::vector<std::vector<double>> losses;
  double all_weights = 0, measured_weights = 0, measured_loss = 0;
  Progress progress(sink, "measuring each layer", static_cast<double>(seen.size()));
  for (const NetworkLayer& layer : network.blocks | std::views::join) {
    const auto count = static_cast<double>(weights.emplace_back(layer.weight).numel());
    grids.push_back(fitting_grids(Grid::Home::kPacked, layer.weight.size(1)));
    losses.push_back(measured_losses(layer, std::exchange(*seen.at(losses.size()), {}), grids.back(), recipe));
    all_weights += count;
    progress.advance();
    if (losses.back().empty()) continue;
    measured_weights += count;
    measured_loss += losses.back()[0];
  }
  const double usual = measured_loss > 0 ? measured_loss / measured_weights : 1;
  std::vector<Knapsack::Item> items(grids.size());
  for (size_t n = 0; n < items.size(); ++n) {
    for (const Grid& grid : grids[n]) {
      const double guess = usual * static_cast<double>(weights[n].numel()) * std::pow(4, 2 - grid.bits());
      items[n].push_back({packed_bytes(grid, weights[n].size(0), weights[n].size(1)),
                          losses[n].empty() ? guess : losses[n][items[n].size()]});
    }
  }
  const Knapsack knapsack(std::move(items));
  const auto budget = static_cast<int64_t>(bits * all_weights / 8);
  require(budget >= knapsack.least_bytes(), "bits is {}, and these layers take at least {:.2f}", bits,
          std::ceil(800 * static_cast<double>(knapsack.least_bytes() + 1) / all_weights) / 100);
  std::vector<Grid> chosen;
  for (const size_t choice : knapsack.within_bytes(budget)) chosen.push_back(grids[chosen.size()][choice]);
  return chosen;
}

std::vector<Grid> grids_of_one_type(const Grid& type, const ForeignNetwork& network) {
  std::vector<Grid> grids;
  for (const NetworkLayer& layer : network.blocks | std::views::join) {
    require(type.fits(layer.weight.size(1)), "{} has {} inputs, and {} needs a multiple of {}", layer.name,
            layer.weight.size(1), type.name, type.span);
    grids.push_back(type);
  }
  return grids;
}

}  // namespace

NetworkBudget::NetworkBudget(std::optional<double> own_bits, const std::string& name)
    : bits(own_bits), type(name.empty() ? nullptr : &grid_named(name)) {
  require(bits.has_value() != (type != nullptr), "give either bits= or type=");
  require(bits.value_or(1) > 0 && bits.value_or(1) <= 1e6, "bits is {}; it must be a positive number",
          bits.value_or(0));
  require(type == nullptr || type->home == Grid::Home::kPacked,
          "a module takes the types P2 to P6 and P8, and not {}. For other programs' types, call compress_model.",
          name);
}

at::Tensor probing_gradient(const at::Tensor& output, bool logits, uint64_t seed) {
  at::Generator random = at::make_generator<at::CPUGeneratorImpl>(seed);
  const at::Tensor noise = at::randn(output.sizes(), random, at::kFloat).to(output.device());
  if (!logits) return noise.to(output.scalar_type());
  // Its covariance is diag(p) - p p^T, which is the Fisher matrix.
  const at::Tensor p = output.to(at::kFloat).softmax(-1), scaled = noise * p.sqrt();
  return (scaled - p * scaled.sum(-1, true)).to(output.scalar_type());
}

std::vector<RoundedLayer> round_network(const ForeignNetwork& network, const RoundingRecipe& recipe,
                                        const NetworkBudget& budget, const std::vector<Observations*>& seen,
                                        const EventSink& sink) {
  std::vector<RoundedLayer> all;
  NetworkChange::make(network, [&](NetworkChange& change) {
    const std::vector<Grid> grids = budget.bits ? grids_within(*budget.bits, network, recipe, seen, sink)
                                                : grids_of_one_type(*budget.type, network);
    const int64_t blocks = std::ssize(network.blocks);
    Progress progress(sink, fmt::format("rounding {} blocks", blocks), static_cast<double>(blocks));
    for (int64_t index = 0; index < blocks; ++index) {
      const std::vector<NetworkLayer>& layers = network.blocks[index];
      const std::shared_ptr<CalibratedBlock> block = network.open_block(index, recipe.aim.has_value());
      block->on_pruned = [&] {
        for (size_t i = 0; i < layers.size(); ++i)
          change.overwrite(layers[i].weight, block->layers[i].linear->weight());
      };
      const std::span own = std::span(grids).subspan(all.size(), layers.size());
      const std::vector<RoundedMatrix> rounded = round_block(
          *block, recipe, own, [&](double share) { progress.set(static_cast<double>(index) + 0.999 * share); });
      for (size_t i = 0; i < layers.size(); ++i)
        all.push_back({own[i].name, packed_matrix(own[i], rounded[i].cpu(), layers[i].weight.size(1))});
      progress.set(static_cast<double>(index + 1));
    }
  });
  return all;
}

}  // namespace palmette::compress

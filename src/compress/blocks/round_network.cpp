#include "compress/blocks/round_network.h"

#include <ATen/ATen.h>

#include <ranges>

#include "compress/blocks/knapsack.h"
#include "compress/rounding/packed_grids.h"
#include "core/require.h"
#include "core/text.h"

namespace palmette::compress {
namespace {

/// The loss of each grid for a layer, or none if the probes have met it too seldom.
std::vector<double> measured_losses(const NetworkLayer& layer, std::span<const Grid> grids,
                                    const RoundingRecipe& recipe) {
  const Sensitivity matrix = layer.sensitivity();
  if (!RowSample::can_draw(matrix)) return {};
  std::vector<double> losses = grid_losses(matrix, grids, recipe);
  if (!std::isfinite(losses[0]))
    throw RunError(fmt::format("the inputs or gradients of {} are not finite", layer.name));
  return losses;
}

/// The grids that each layer may take, and a knapsack over them.
struct NetworkAllocation {
  [[nodiscard]] std::vector<Grid> grids_of(const std::vector<size_t>& choices) const {
    std::vector<Grid> chosen;
    chosen.reserve(choices.size());
    for (const size_t choice : choices) chosen.push_back(grids[chosen.size()][choice]);
    return chosen;
  }

  std::vector<std::vector<Grid>> grids;
  Knapsack knapsack;
  double weights;
};

/// A layer that was not measured is taken to lose as much for each weight as the others do at 2 bits, and a quarter of
/// that with each further bit.
NetworkAllocation measured_allocation(const ForeignNetwork& network, const RoundingRecipe& recipe,
                                      const EventSink& sink) {
  std::vector<at::Tensor> weights;
  std::vector<std::vector<Grid>> grids;
  std::vector<std::vector<double>> losses;
  double all_weights = 0, measured_weights = 0, measured_loss = 0;
  Progress progress(sink, "measuring each layer",
                    static_cast<double>(std::ranges::distance(network.blocks | std::views::join)));
  for (const NetworkLayer& layer : network.blocks | std::views::join) {
    const auto count = static_cast<double>(weights.emplace_back(layer.weight).numel());
    std::vector<Grid>& own = grids.emplace_back(fitting_grids(Grid::Home::kPacked, layer.inputs()));
    std::ranges::copy(masked_grids(layer.weight, recipe.chain, nullptr), std::back_inserter(own));
    if (losses.emplace_back(measured_losses(layer, own, recipe)).empty())
      std::erase_if(own, std::mem_fn(&Grid::is_masked));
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
      items[n].push_back({packed_bytes(grid, weights[n].size(0), weights[n][0].numel()),
                          losses[n].empty() ? guess : losses[n][items[n].size()]});
    }
  }
  return {std::move(grids), Knapsack(std::move(items)), all_weights};
}

std::vector<Grid> grids_within(const NetworkBudget& budget, const NetworkAllocation& allocation) {
  const int64_t least = allocation.knapsack.least_bytes();
  const int64_t bytes = budget.size.value_or(static_cast<int64_t>(budget.bits.value_or(0) * allocation.weights / 8));
  require(bytes >= least, "the budget is {} bytes, and these layers take at least {:.2f} bits a weight, or {} bytes",
          bytes, std::ceil(800 * static_cast<double>(least + 1) / allocation.weights) / 100, least);
  return allocation.grids_of(allocation.knapsack.within_bytes(bytes));
}

std::vector<Grid> grids_of_one_type(const Grid& type, const ForeignNetwork& network, const RoundingChain& chain) {
  std::vector<Grid> grids;
  for (const NetworkLayer& layer : network.blocks | std::views::join) {
    require(type.fits(layer.inputs()), "{} has {} inputs, and {} needs a multiple of {}", layer.name, layer.inputs(),
            type.name, type.span);
    grids.push_back(type);
    if (type.is_masked()) grids.back().sparsity = masked_grids(layer.weight, chain, &type)[0].sparsity;
  }
  return grids;
}

std::vector<RoundedLayer> round_layers(const ForeignNetwork& network, const RoundingRecipe& recipe,
                                       std::span<const Grid> grids, NetworkChange& change, const EventSink& sink) {
  std::vector<RoundedLayer> all;
  const int64_t blocks = std::ssize(network.blocks);
  Progress progress(sink, fmt::format("rounding {} blocks", blocks), static_cast<double>(blocks));
  for (int64_t index = 0; index < blocks; ++index) {
    const std::vector<NetworkLayer>& layers = network.blocks[index];
    const std::shared_ptr<CalibratedBlock> block = network.open_block(index, recipe.aim.has_value());
    block->on_pruned = [&] {
      for (size_t i = 0; i < layers.size(); ++i) change.overwrite(layers[i].weight, block->layers[i].linear->weight());
    };
    const std::span own = grids.subspan(all.size(), layers.size());
    const std::vector<RoundedMatrix> rounded = round_block(
        *block, recipe, own, [&](double share) { progress.set(static_cast<double>(index) + 0.999 * share); });
    for (size_t i = 0; i < layers.size(); ++i)
      all.push_back({own[i].name, packed_matrix(own[i], rounded[i].cpu(), layers[i].inputs())});
    progress.set(static_cast<double>(index + 1));
  }
  return all;
}

/// Rounds again, for less estimated loss, for as long as the measured divergence is too high.
std::vector<RoundedLayer> round_within_divergence(double most, const NetworkDivergence& divergence,
                                                  const ForeignNetwork& network, const RoundingRecipe& recipe,
                                                  NetworkChange& change, const EventSink& sink) {
  const NetworkAllocation allocation = measured_allocation(network, recipe, sink);
  std::vector<size_t> choices = allocation.knapsack.within_loss(2 * divergence.positions * most);
  for (int attempt = 1;; ++attempt) {
    std::vector<RoundedLayer> all = round_layers(network, recipe, allocation.grids_of(choices), change, sink);
    const double kl = divergence.measure();
    if (kl <= most) return all;
    const double loss = lowered_loss(allocation.knapsack.total_of(choices).loss, kl, most, attempt);
    const std::vector<size_t> before = std::exchange(choices, allocation.knapsack.within_loss(loss));
    if (choices == before)
      throw RunError(fmt::format("the finest types give a KL divergence of {:.3g}, and max_kl is {}", kl, most));
    change.roll_back();
  }
}

}  // namespace

NetworkBudget::NetworkBudget(const std::string& own_size, std::optional<double> own_bits, std::optional<double> own_kl,
                             const std::string& name)
    : size(parsed_size(own_size, "size")),
      bits(own_bits),
      max_kl(own_kl),
      type(name.empty() ? nullptr : &grid_named(name)) {
  require(std::ranges::count(std::array{size.has_value(), bits.has_value(), max_kl.has_value(), type != nullptr},
                             true) == 1,
          "give exactly one of size=, bits=, max_kl= and type=");
  require(max_kl.value_or(1) > 0, "max_kl is {}; it must be above 0", max_kl.value_or(0));
  require(bits.value_or(1) > 0 && bits.value_or(1) <= 1e6, "bits is {}; it must be a positive number",
          bits.value_or(0));
  require(
      type == nullptr || type->home == Grid::Home::kPacked,
      "a module takes the types P2 to P6, P8 and M2 to M6, and not {}. For other programs' types, call compress_model.",
      name);
}

bool NetworkBudget::shrinks(const at::Tensor& weight) const {
  constexpr int64_t kHeader = 800;  // About what a matrix adds to a file's header.
  return std::cmp_less(
      packed_bytes(type != nullptr ? *type : grid_named("P4"), weight.size(0), weight[0].numel()) + kHeader,
      weight.nbytes());
}

std::vector<RoundedLayer> round_network(const ForeignNetwork& network, const RoundingRecipe& recipe,
                                        const NetworkBudget& budget, const NetworkDivergence& divergence,
                                        const EventSink& sink) {
  std::vector<RoundedLayer> all;
  NetworkChange::make(network, [&](NetworkChange& change) {
    if (budget.max_kl) {
      all = round_within_divergence(*budget.max_kl, divergence, network, recipe, change, sink);
      return;
    }
    const std::vector<Grid> grids = budget.type != nullptr
                                        ? grids_of_one_type(*budget.type, network, recipe.chain)
                                        : grids_within(budget, measured_allocation(network, recipe, sink));
    all = round_layers(network, recipe, grids, change, sink);
  });
  return all;
}

}  // namespace palmette::compress

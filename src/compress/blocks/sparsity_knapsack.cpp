#include "compress/blocks/sparsity_knapsack.h"

#include <ATen/ATen.h>

#include "compress/blocks/knapsack.h"
#include "compress/layer/solver.h"
#include "compress/rounding/layer_inputs.h"
#include "core/require.h"

namespace palmette::compress {
namespace {

constexpr int kTried = 7, kBetween = 16;  // The sparsities that are tried, and the steps from one to the next.

const bool kKnapsackRegistered = register_method(
    {.name = "knapsack",
     .family = "allocate",
     .summary = "Measures what each sparsity would cost each layer, and chooses them all for the least sum. Chosen "
                "with --allocation knapsack.",
     .options = {real_option("least", 0.4, "The least density of a layer, as a share of their mean.", 0.01, 1)},
     .fidelity = Fidelity::kInvariant,
     .evidence = "The layers have the given sparsity together, and a layer that matters little gets the most zeros."});

}  // namespace

SparsityKnapsack::SparsityKnapsack(const Pattern& pattern, const Options& options) : pattern_(pattern) {
  const double most = 1 - options.real("least") * (1 - pattern.sparsity);
  for (int i = 0; i <= kTried; ++i) tried_.push_back(most * i / kTried);
}

void SparsityKnapsack::add(const std::string& name, const std::string& group, int64_t weights,
                           const Sensitivity& matrix) {
  Group& own = groups_[group];
  own.names.push_back(name);
  own.weights += weights;
  if (!RowSample::can_draw(matrix)) return;
  const RowSample sample(matrix);
  if (!(sample.gram.diagonal().sum() + matrix.influence.sum()).isfinite().item<bool>())
    throw RunError(fmt::format("the inputs or gradients of {} hold NaN or overflow float32", name));
  const double scarcity = static_cast<double>(sample.gram.size(0)) / static_cast<double>(sample.tokens);
  LayerProblem problem{sample.rows, with_ridge(sample.gram, scarcity / 4), sample.gram.diagonal().sqrt(), pattern_};
  std::vector<at::Tensor> results;
  for (const double sparsity : tried_) {
    problem.pattern.sparsity = sparsity;
    results.push_back(SolverChain("sparsegpt", {}).solve(problem).weight);
  }
  own.losses.resize(tried_.size());
  std::ranges::transform(own.losses, sample.losses(results), own.losses.begin(), std::plus());
}

// The loss of the smallest weights grows as the cube of their share, so its cube root is interpolated.
std::map<std::string, double> SparsityKnapsack::sparsities() const {
  const auto sparsity_at = [&](size_t step) { return tried_.back() * static_cast<double>(step) / (kTried * kBetween); };
  std::vector<Knapsack::Item> items;
  int64_t weights = 0;
  for (const auto& [key, group] : groups_) {
    if (group.losses.empty()) continue;
    weights += group.weights;
    Knapsack::Item& item = items.emplace_back();
    for (int step = 0; step <= kTried * kBetween; ++step) {
      const int below = std::min(step / kBetween, kTried - 1);
      const double root = std::lerp(std::cbrt(group.losses[below]), std::cbrt(group.losses[below + 1]),
                                    static_cast<double>(step) / kBetween - below);
      item.push_back({Pattern{.sparsity = sparsity_at(step)}.kept(group.weights), std::pow(root, 3)});
    }
  }
  const Knapsack knapsack(std::move(items));
  const std::vector<size_t> chosen = knapsack.within_bytes(std::max(pattern_.kept(weights), knapsack.least_bytes()));
  const int64_t zeros = std::max<int64_t>(1, weights - knapsack.total_of(chosen).bytes);
  const double fit = pattern_.sparsity * static_cast<double>(weights) / static_cast<double>(zeros);  // Nearly 1.
  std::map<std::string, double> all;
  for (auto step = chosen.begin(); const auto& [key, group] : groups_) {
    const double own = group.losses.empty() ? pattern_.sparsity : std::min(fit * sparsity_at(*step++), tried_.back());
    for (const std::string& name : group.names) all[name] = own;
  }
  return all;
}

}  // namespace palmette::compress

#include "compress/rounding/rounder.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "core/require.h"
#include "core/text.h"
#include "ops/sparse/masks.h"

namespace palmette::compress {
namespace {

std::map<std::string, Rounder>& rounders() {
  static std::map<std::string, Rounder> instance;
  return instance;
}

}  // namespace

bool register_rounder(MethodInfo info, Rounder rounder) {
  info.family = "round";
  rounders().emplace(info.name, rounder);
  return register_method(std::move(info));
}

RoundingChain::RoundingChain(const std::string& methods, const Settings& settings, const std::string& pattern,
                             std::optional<double> sparsity) {
  std::vector<std::string> pruners, own;
  for (const std::string& given : chained_names(methods)) {
    const std::string name = method(given).name;
    require(rounders().contains(name) || own.empty(), "'{}' does not round, so it cannot follow a method that does",
            name);
    (rounders().contains(name) ? own : pruners).push_back(name);
  }
  if (own.empty()) own = {"feedback", "grid-search"};
  if (rounders().at(own[0]).refines) own.insert(own.begin(), "nearest");
  if (!pruners.empty() || sparsity || !pattern.empty()) {
    require(lower_case(pattern) != "channels", "the pattern channels changes the shapes. Run `prune` first.");
    pruning_.emplace(methods_or_default(fmt::to_string(fmt::join(pruners, "+")), pattern), settings);
    pattern_ = pruning_->pattern(pattern, sparsity);
    names_ = pruning_->names();
  }
  for (const std::string& name : own) {
    require(rounders().at(name).refines || steps_.empty(), "'{}' rounds afresh, and would discard the method before it",
            name);
    steps_.push_back({rounders().at(name), Options(name, settings)});
    names_.push_back(name);
  }
  if (!pruning_) pruning_.emplace(needs_gram() ? methods_or_default("", "") : "magnitude", Settings());
}

bool RoundingChain::needs_gram() const {
  return pattern_ || std::ranges::any_of(steps_, [](const Step& step) { return step.rounder.needs_gram; });
}

double RoundingChain::ridge() const {
  const Options& first = steps_[0].options;
  return first.values().contains("ridge") ? first.real("ridge") : 0;
}

bool RoundingChain::emphasises() const {
  const Options& first = steps_[0].options;
  return first.values().contains("emphasis") && first.flag("emphasis");
}

RoundingChain RoundingChain::unrefined() const {
  RoundingChain first = *this;
  first.steps_.erase(first.steps_.begin() + 1, first.steps_.end());
  if (!pattern_ && needs_gram()) first.pruning_.emplace("sparsegpt", Settings());
  return first;
}

at::Tensor RoundingChain::kept_of(const at::Tensor& original, at::Tensor& weight, const at::Tensor& gram,
                                  const Grid& grid) const {
  at::Tensor support =
      grid.holds_zeros() && ops::is_pruned(original, ops::kBeyondRounding) ? original != 0 : at::Tensor();
  const Pattern pattern = pattern_.value_or(Pattern{.scope = Scope::kMatrix, .sparsity = grid.sparsity});
  if (!pruning_ || (!pattern_ && !grid.is_masked())) return support;
  if (!pattern_ && support.defined() && support.count_nonzero().item<int64_t>() <= pattern.kept(weight.numel()))
    return support;
  if (support.defined()) weight = weight * support;  // The solvers keep a weight's zeros.
  require(grid.holds_zeros(), "the type {} cannot hold exact zeros, so it takes no pruning", grid.name);
  const at::Tensor norms = gram.defined() ? gram.diagonal().sqrt() : weight.new_ones({weight.size(1)});
  const PrunedLayer pruned =
      pruning_->solve({.weight = weight, .gram = gram, .input_norms = norms, .pattern = pattern});
  weight = pruned.weight;
  return pruned.mask;
}

RoundedMatrix RoundingChain::round(const at::Tensor& weight, const LayerInputs& inputs, const Grid& grid,
                                   const at::Tensor& kept) const {
  const InputBasis& basis = inputs.seen_by(grid);
  const RoundingProblem problem{grid, basis, basis.weight_for(weight), kept.defined() ? basis.padded(kept) : kept};
  RoundedMatrix matrix;
  for (const Step& step : steps_) step.rounder.run(problem, step.options, matrix);
  matrix.input_scales = basis.input_scales();
  return matrix;
}

}  // namespace palmette::compress

// The seam between rounding methods and everything that runs them. A method is one file that calls register_rounder.
#pragma once

#include <functional>

#include "compress/layer/solver.h"
#include "compress/rounding/layer_inputs.h"

namespace palmette::compress {

/// Some rows to round, in the basis of their grid. The loss is tr((W - Q) G (W - Q)^T).
struct RoundingProblem {
  const Grid& grid;
  const InputBasis& inputs;
  at::Tensor weight;  ///< W, contiguous float32.
  at::Tensor kept;    ///< If defined, the entries outside it must be zero.
};

struct Rounder {
  /// Updates the matrix, which is empty unless the method refines.
  void (*run)(const RoundingProblem&, const Options&, RoundedMatrix&);
  bool refines = false;
  bool needs_gram = true;
};

bool register_rounder(MethodInfo info, Rounder rounder);

/// Methods joined by '+': any that prune, then one that rounds, then any that refine its result.
class RoundingChain {
 public:
  /// Without `methods` it takes the best, after the best pruning if there is a sparsity or a pattern.
  explicit RoundingChain(const std::string& methods, const Settings& settings = {}, const std::string& pattern = "",
                         std::optional<double> sparsity = std::nullopt);

  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  [[nodiscard]] bool needs_gram() const;
  [[nodiscard]] const std::optional<Pattern>& pattern() const { return pattern_; }
  /// The share for with_ridge that its methods expect of a Gram matrix.
  [[nodiscard]] double ridge() const;
  /// Whether its methods take an Emphasis.
  [[nodiscard]] bool emphasises() const;
  /// The chain without its refinements and with quick masks, which tells good grids from bad ones sooner.
  [[nodiscard]] RoundingChain unrefined() const;

  /// Returns the entries that may be other than zero, or an undefined tensor for all. A layer that was pruned keeps
  /// its zeros if the grid can hold them. If the chain prunes or the grid has a mask, it replaces `weight`, which
  /// stands for the `original`.
  [[nodiscard]] at::Tensor kept_of(const at::Tensor& original, at::Tensor& weight, const at::Tensor& gram,
                                   const Grid& grid) const;
  /// Rounds some rows of a layer.
  [[nodiscard]] RoundedMatrix round(const at::Tensor& weight, const LayerInputs& inputs, const Grid& grid,
                                    const at::Tensor& kept = {}) const;

 private:
  struct Step {
    Rounder rounder;
    Options options;
  };

  std::vector<std::string> names_;
  std::optional<SolverChain> pruning_;  // Without a pattern, it serves the grids that have masks.
  std::optional<Pattern> pattern_;
  std::vector<Step> steps_;
};

}  // namespace palmette::compress

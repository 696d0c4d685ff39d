// The seam between pruning methods and everything that runs them. A method is one file that calls register_solver.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

#include "compress/layer/pattern.h"
#include "core/registry.h"
#include "palmette/prune/layer.h"

namespace palmette::compress {

/// One layer to prune. Its tensors are contiguous float32, and a solver leaves them as they are.
struct LayerProblem {
  at::Tensor weight;       ///< W, [outputs, inputs].
  at::Tensor gram;         ///< G. Undefined unless a solver needs it.
  at::Tensor input_norms;  ///< sqrt(diag G).
  Pattern pattern;
  std::function<void()> heartbeat = [] {};  ///< Called now and then in long solves; may throw to stop them.
  /// The nonzero entries of a layer that is pruned already, outside which no weight may be kept. A chain sets it.
  at::Tensor support;
  /// The scores by which the chain's first method ranked the weights, if it has any. A chain sets it.
  std::function<at::Tensor()> first_scores;

  /// The pattern's best mask within the support.
  [[nodiscard]] at::Tensor select(const at::Tensor& scores) const;
  /// Scores whose magnitudes rank every entry of the support above all the others.
  [[nodiscard]] at::Tensor support_first(const at::Tensor& scores) const;
};

/// A pruning method's function and traits.
struct LayerSolver {
  /// Updates the layer, which is empty unless the solver refines.
  void (*run)(const LayerProblem&, const Options&, PrunedLayer&);
  bool refines = false;  ///< Starts from a mask.
  bool changes_weights = false;
  bool needs_gram = true;
  Scope usual_scope = Scope::kMatrix;  ///< If channels, it takes no other.
  bool takes_channels = false;
  at::Tensor (*scores)(const LayerProblem&, const Options&) = nullptr;  ///< If it only keeps the best by these.
};

bool register_layer_solver(MethodInfo info, LayerSolver solver);

/// `methods`, or if that is empty the best one for the pattern.
std::string methods_or_default(const std::string& methods, const std::string& pattern);

/// The names in a chain of methods, which '+' or ',' joins.
std::vector<std::string> chained_names(const std::string& methods);

/// Methods joined by '+': one that makes a mask, then any that refine it. Wanda comes first if none makes one.
class SolverChain {
 public:
  SolverChain(const std::string& methods, const Settings& settings, bool mask_is_given = false);

  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  [[nodiscard]] bool needs_gram() const;
  [[nodiscard]] bool changes_weights() const { return steps_.back().solver.changes_weights; }

  /// The pattern that the text names, or the usual one; refused if a method cannot follow it.
  [[nodiscard]] Pattern pattern(const std::string& text, std::optional<double> sparsity) const;

  /// Prunes a layer. The zeros of one that is pruned already stay, even if it then has more than the pattern asks for.
  [[nodiscard]] PrunedLayer solve(LayerProblem problem, const at::Tensor& mask = {}) const;

 private:
  struct Step {
    LayerSolver solver;
    Options options;
  };

  std::vector<std::string> names_;
  std::vector<Step> steps_;
};

/// Makes the layer W with the zeros of `mask`, besides its own.
void keep_unchanged(const LayerProblem& problem, const at::Tensor& mask, PrunedLayer& layer);

/// |W_ij| n_j: the root of the loss from dropping that weight alone.
at::Tensor wanda_scores(const at::Tensor& weight, const at::Tensor& input_norms);

/// The loss of each row of V, in float64.
at::Tensor row_losses(const LayerProblem& problem, const at::Tensor& pruned);

}  // namespace palmette::compress

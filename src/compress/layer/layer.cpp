#include "palmette/prune/layer.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "compress/layer/solver.h"
#include "compress/rounding/rounder.h"
#include "core/plain_tensors.h"
#include "core/require.h"
#include "ops/precision.h"
#include "palmette/prune/round.h"

namespace palmette {
namespace {

at::Tensor checked_matrix(const char* who, const char* name, const at::Tensor& x) {
  require(x.defined() && x.dim() == 2 && x.numel() > 0 && x.is_floating_point() && x.layout() == at::kStrided,
          "{}: {} must be a dense floating-point matrix that is not empty", who, name);
  at::Tensor matrix = x.detach().to(at::kFloat).contiguous();
  require(matrix.isfinite().all().item<bool>(), "{}: {} holds NaN or infinity", who, name);
  return matrix;
}

at::Tensor checked_gram(const char* who, const at::Tensor& gram, const at::Tensor& weight) {
  const at::Tensor g = checked_matrix(who, "gram", gram);
  const int64_t inputs = weight.size(1);
  require(g.device() == weight.device(), "{}: the weight is on {}, and the gram on {}", who, weight.device().str(),
          g.device().str());
  require(g.size(0) == inputs && g.size(1) == inputs, "{}: a weight of shape {} needs a gram of [{}, {}], not {}", who,
          weight.sizes(), inputs, inputs, g.sizes());
  require((g.diagonal() >= 0).all().item<bool>() && ((g - g.t()).abs().max() <= 1e-3 * g.abs().max()).item<bool>(),
          "{}: gram must be symmetric with no negative diagonal entry, as X^T X is", who);
  return ((g + g.t()) / 2).contiguous();
}

/// A given mask sets the sparsity; a pattern beside it only says where weights may move.
void check_mask(const at::Tensor& mask, const at::Tensor& weight, const LayerOptions& options,
                const compress::Pattern& pattern) {
  require(mask.sizes() == weight.sizes() && mask.scalar_type() == at::kBool && mask.device() == weight.device(),
          "prune_layer: mask must be boolean, with the weight's shape {} and device", weight.sizes());
  require(!options.sparsity, "prune_layer: the mask fixes the sparsity. Give only one of them.");
  require(pattern.scope != compress::Scope::kGroups ||
              (mask.reshape({-1, pattern.m}).sum(1) <= pattern.n).all().item<bool>(),
          "prune_layer: the mask does not follow the pattern {}", pattern.name());
}

}  // namespace

PrunedLayer prune_layer(const at::Tensor& weight, const at::Tensor& gram, const LayerOptions& options,
                        const at::Tensor& mask) {
  const PlainTensors plain;
  const ops::FullPrecision precision;
  const compress::SolverChain chain(compress::methods_or_default(options.method, options.pattern), options.settings,
                                    mask.defined());
  require_settings_apply(options.settings, chain.names());
  compress::LayerProblem problem{.weight = checked_matrix("prune_layer", "weight", weight),
                                 .pattern = chain.pattern(options.pattern, options.sparsity)};
  problem.gram = checked_gram("prune_layer", gram, problem.weight);
  problem.input_norms = problem.gram.diagonal().sqrt();
  problem.pattern.require_fits("the weight", weight.size(1));
  if (!mask.defined()) return chain.solve(problem);
  check_mask(mask, weight, options, problem.pattern);
  return chain.solve(problem, mask.clone(at::MemoryFormat::Contiguous));
}

at::Tensor round_layer(const at::Tensor& weight, const at::Tensor& gram, const std::string& type,
                       const LayerOptions& options) {
  const PlainTensors plain;
  const ops::FullPrecision precision;
  const compress::RoundingChain chain(options.method, options.settings, options.pattern, options.sparsity);
  require_settings_apply(options.settings, chain.names());
  const compress::Grid& grid = compress::grid_named(type);
  at::Tensor w = checked_matrix("round_layer", "weight", weight);
  const at::Tensor g = checked_gram("round_layer", gram, w);
  require(grid.fits(w.size(1)), "round_layer: the weight has {} inputs, and {} needs a multiple of {}", w.size(1),
          grid.name, grid.span);
  if (chain.pattern()) chain.pattern()->require_fits("the weight", w.size(1));
  const at::Tensor kept = chain.kept_of(at::Tensor(w), w, g, grid);
  const compress::LayerInputs inputs(chain.needs_gram() ? compress::with_ridge(g, chain.ridge()) : at::Tensor(),
                                     w.square().mean(0));
  return chain.round(w, inputs, grid, kept).weight(grid, w.size(1));
}

}  // namespace palmette

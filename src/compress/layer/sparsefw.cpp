// SparseFW: freeze the best-scored part of a mask, relax the rest to [0, 1], run Frank-Wolfe, and round.
#include <ATen/ATen.h>

#include "compress/layer/solver.h"
#include "ops/sparse/frank_wolfe.h"

namespace palmette::compress {
namespace {

/// Returns the better mask for each part, which is a row unless the matrix shares one budget.
at::Tensor improve(const LayerProblem& problem, const Options& options, const at::Tensor& start,
                   const at::Tensor& saliency) {
  const int64_t group = problem.pattern.group(start);
  const int64_t part = std::max(group, start.size(1));
  const at::Tensor scores = at::where(start, saliency.abs(), -1);
  const at::Tensor frozen_counts =
      (start.view({-1, part}).sum(1, false, at::kDouble) * options.real("alpha") + 1e-9).floor();
  const at::Tensor frozen = ops::largest_in_groups(scores, part, frozen_counts);
  const ops::RelaxedMask relaxed = ops::relax_mask({.gram = problem.gram,
                                                    .weight = problem.weight,
                                                    .start = start,
                                                    .frozen = frozen,
                                                    .group = group,
                                                    .steps = options.integer("steps"),
                                                    .tolerance = options.real("gap"),
                                                    .heartbeat = problem.heartbeat});
  const at::Tensor rounded = ops::largest_in_groups(relaxed.mask + frozen, group, start.view({-1, group}).sum(1));
  const auto loss = [&](const at::Tensor& mask) {
    return row_losses(problem, problem.weight * mask).view({start.numel() / part, -1}).sum(1, true);
  };
  return at::where(loss(rounded) < loss(start), rounded, start);
}

void sparsefw(const LayerProblem& problem, const Options& options, PrunedLayer& layer) {
  constexpr int64_t kRowsPerHeartbeat = 384;
  const int64_t rows = layer.mask.size(0);
  const int64_t band = problem.pattern.scope == Scope::kMatrix ? rows : kRowsPerHeartbeat;
  const at::Tensor scores =
      problem.first_scores ? problem.first_scores() : wanda_scores(problem.weight, problem.input_norms);
  for (int64_t first = 0; first < rows; first += band) {
    problem.heartbeat();
    LayerProblem part = problem;
    part.weight = problem.weight.slice(0, first, first + band);
    const at::Tensor mask = layer.mask.slice(0, first, first + band);
    mask.copy_(improve(part, options, mask, scores.slice(0, first, first + band)));
  }
  keep_unchanged(problem, layer.mask, layer);
}

const bool kSparseFwRegistered = register_layer_solver(
    {.name = "sparsefw",
     .summary = "Improves a mask by solving its convex relaxation with Frank-Wolfe, then rounding.",
     .paper = "Roux et al. 2025, arXiv:2510.13713",
     .options = {{.name = "alpha",
                  .default_value = 0.9,
                  .help = "Share of the kept weights that is frozen, by the first method's scores or else Wanda's.",
                  .max = 1},
                 {.name = "steps", .default_value = int64_t{2000}, .help = "Most iterations.", .max = 1e7},
                 {.name = "gap",
                  .default_value = 0.02,
                  .help = "Stop when the duality gap is this share of the loss.",
                  .max = 1}},
     .fidelity = Fidelity::kInvariant,
     .evidence = "It keeps its frozen set, and no row ends with a higher loss than it began with. Unlike the paper it "
                 "stops at a small duality gap, freezes only weights of the starting mask, and keeps that mask in a "
                 "row where rounding is no better."},
    {.run = sparsefw, .refines = true, .usual_scope = Scope::kRow});

}  // namespace
}  // namespace palmette::compress

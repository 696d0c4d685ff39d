// Methods that rank each weight by a score and leave the kept ones unchanged.
#include <ATen/ATen.h>

#include <cfloat>

#include "compress/layer/solver.h"

namespace palmette::compress {
namespace {

at::Tensor magnitude(const LayerProblem& problem, const Options& /*options*/) { return problem.weight; }

at::Tensor wanda(const LayerProblem& problem, const Options& /*options*/) {
  return wanda_scores(problem.weight, problem.input_norms);
}

/// (|W_ij| / sum_r |W_rj| + |W_ij| / sum_c |W_ic|) n_j^power
at::Tensor ria(const LayerProblem& problem, const Options& options) {
  const at::Tensor size = problem.weight.abs();
  const auto share = [&](int64_t dim) { return size / size.sum(dim, true).clamp_min(FLT_MIN); };
  return (share(0) + share(1)) * problem.input_norms.pow(options.real("power"));
}

/// Keeps the weights whose scores are largest in magnitude.
void keep_best(const LayerProblem& problem, const Options& /*options*/, PrunedLayer& layer) {
  keep_unchanged(problem, problem.select(problem.first_scores()), layer);
}

const bool kMagnitude = register_layer_solver(
    {.name = "magnitude",
     .summary = "Keeps the largest weights.",
     .paper = "Han et al. 2015, arXiv:1506.02626",
     .fidelity = Fidelity::kInvariant,
     .evidence = "It keeps exactly the pattern's count, and agrees with wanda where all inputs have the same norm."},
    {.run = keep_best, .needs_gram = false, .takes_channels = true, .scores = magnitude});

const bool kWanda = register_layer_solver(
    {.name = "wanda",
     .summary = "Keeps the largest products of a weight and its input's norm.",
     .paper = "Sun et al. 2024, arXiv:2306.11695",
     .fidelity = Fidelity::kInvariant,
     .evidence = "Its masks match the paper's rule, written out with PyTorch hooks, and do not "
                 "depend on how inputs are scaled."},
    {.run = keep_best, .needs_gram = false, .usual_scope = Scope::kRow, .takes_channels = true, .scores = wanda});

const bool kRia = register_layer_solver(
    {.name = "ria",
     .summary = "Keeps the weights with the largest share of their row and column, scaled by the input's norm.",
     .paper = "Zhang et al. 2024, Plug-and-Play (ICLR)",
     .options = {{.name = "power", .default_value = 0.5, .help = "Exponent of the input's norm.", .max = 4}},
     .fidelity = Fidelity::kInvariant,
     .evidence = "Matches the paper's score, written out in PyTorch."},
    {.run = keep_best, .needs_gram = false, .scores = ria});

}  // namespace
}  // namespace palmette::compress

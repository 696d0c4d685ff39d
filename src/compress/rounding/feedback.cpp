// Rounding with error feedback: each input is rounded in turn, and those still to come make up for its error.
// As in sparsegpt.cpp, G = R R^T with R upper triangular, and U = R^-1. On entering the group J the weights are
//   W_J + (W - Q)_{<J} R_{<J,J} U_JJ,
// and an error e of the input j costs (e / U_jj)^2. All matrices here are transposed, to have a column for each output.
#include <ATen/ATen.h>

#include "compress/layer/damping.h"
#include "compress/rounding/rounder.h"
#include "compress/rounding/scale_trials.h"
#include "ops/dense/matmul.h"
#include "ops/packed/rounding.h"

namespace palmette::compress {
namespace {

/// `trials` gives the scalings to try for a group's weights [group, outputs].
RoundedMatrix round_in_order(const RoundingProblem& problem, const SweepOrder& sweep,
                             const std::function<Scaling(const at::Tensor&)>& trials) {
  constexpr int64_t kBand = 256;  // Inputs whose errors are passed on in one product.
  const Grid& grid = problem.grid;
  RoundedMatrix matrix = blank_matrix(grid, problem.weight);
  const auto in_order = [&](const at::Tensor& x) { return ops::row_major(x.t()).index_select(0, sweep.order); };
  const at::Tensor dense = in_order(problem.weight), levels = grid.level_tensor(dense.device());
  const at::Tensor kept = problem.kept.defined() ? in_order(problem.kept.to(at::kFloat)) : at::Tensor();
  const at::Tensor diagonals = sweep.inverses.diagonal(0, 1, 2);
  const at::Tensor feedbacks = (sweep.inverses / diagonals.unsqueeze(2)).mT().contiguous(),
                   costs = diagonals.pow(-2).contiguous();
  const at::Tensor carried = at::zeros_like(dense), lost = at::empty_like(dense), found = at::empty_like(dense);
  const auto pass_on = [&](int64_t begin, int64_t end, int64_t last) {
    if (end == last) return;
    ops::matmul_into(carried.slice(0, end, last), sweep.root.slice(0, begin, end).slice(1, end, last).t(),
                     ops::PackedMatrix(lost.slice(0, begin, end)), {.accumulate = true});
  };
  for (int64_t place = 0; place < std::ssize(sweep.groups); ++place) {
    const int64_t begin = place * grid.group, end = begin + grid.group, group = sweep.groups[place];
    const auto own = [&](const at::Tensor& x) { return x.defined() ? x.slice(0, begin, end) : x; };
    const at::Tensor weights = ops::matmul(sweep.inverses[place].t(), own(carried)).add_(own(dense));
    const int64_t span = grid.span > 0 ? group * grid.group / grid.span : 0;
    const StoredScaling stored(
        grid, trials(weights),
        {matrix.scales.select(1, span), grid.offsets ? matrix.offsets.select(1, span) : at::Tensor()});
    const auto [rounded, trial] =
        ops::round_group({levels, feedbacks[place], costs[place], weights, own(kept), stored.effect.scales.contiguous(),
                          stored.effect.offsets.contiguous()});
    const auto best = [&](const at::Tensor& x) { return x.gather(0, trial)[0]; };
    (grid.has_steps() ? matrix.steps : matrix.scales).select(1, group).copy_(best(stored.numbers.scales));
    own(found).copy_(rounded);
    own(lost).copy_(own(dense)).addcmul_(rounded, best(stored.effect.scales), -1);
    if (grid.offsets) {
      (grid.has_steps() ? matrix.offset_steps : matrix.offsets).select(1, group).copy_(best(stored.numbers.offsets));
      own(lost).sub_(best(stored.effect.offsets));
    }
    const int64_t band = begin / kBand * kBand, band_end = std::min(band + kBand, dense.size(0));
    end < band_end ? pass_on(begin, end, band_end) : pass_on(band, end, dense.size(0));
  }
  matrix.codes.copy_(ops::nearest_codes(found, levels).to(at::kByte).index_select(0, sweep.order.argsort()).t());
  return matrix;
}

void gptq(const RoundingProblem& problem, const Options& options, RoundedMatrix& matrix) {
  const Grid& grid = problem.grid;
  const SweepOrder& sweep = problem.inputs.sweep(grid.group, /*sorted=*/false, options.real("damping"));
  matrix = round_in_order(problem, sweep, [&](const at::Tensor& weights) -> Scaling {
    if (grid.offsets) return covering(grid, weights, 0);
    const at::Tensor scales = weights.abs().amax(0, true) * (2 / (grid.levels.back() - grid.levels[0]));
    return {scales, at::zeros_like(scales)};
  });
}

void feedback(const RoundingProblem& problem, const Options& options, RoundedMatrix& matrix) {
  const Grid& grid = problem.grid;
  matrix = round_in_order(
      problem, problem.inputs.sweep(grid.group, /*sorted=*/true, 0),
      [&](const at::Tensor& weights) { return trial_scalings(grid, weights, options.integer("trials")); });
}

const bool kGptqRegistered = register_rounder(
    {.name = "gptq",
     .summary = "Rounds the inputs from left to right, and corrects the later ones for each.",
     .paper = "Frantar et al. 2023, arXiv:2210.17323",
     .options = {damping_option()},
     .fidelity = Fidelity::kCode,
     .evidence = "Gives the levels of the authors' code for INT4, which is their symmetric grid with groups of 128. It "
                 "does not zero the weights of a dead input."},
    {.run = gptq});

const bool kFeedbackRegistered = register_rounder(
    {.name = "feedback",
     .summary =
         "Error feedback with the largest inputs first. Each group is rounded with many scales, and keeps the best.",
     .paper = "After GPTQ: Frantar et al. 2023, arXiv:2210.17323",
     .options = {count_option("trials", 64, "The scales that each group tries.", 1, 1024),
                 real_option("ridge", 0.01, "Added to each diagonal entry of the Gram matrix, as a share of it.", 0,
                             1e3),
                 flag_option("emphasis", true,
                             "In a language model, weigh the first tokens by their gradients, and let the rows of an "
                             "attention head make up for each other.")},
     .fidelity = Fidelity::kInvariant,
     .evidence = "With uncorrelated inputs and one trial it is nearest rounding, and with correlated ones it loses "
                 "less than gptq. The search among scales is Palmette's own."},
    {.run = feedback});

}  // namespace
}  // namespace palmette::compress

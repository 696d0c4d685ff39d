// ALPS: ADMM with a penalty that grows until the mask settles, then conjugate gradients on that mask.
// The authors invert A + rho I from an eigendecomposition, as a GPU does here if it can. Otherwise one Cholesky
// factorisation for each rho gives the same steps.
#include <ATen/ATen.h>

#include "compress/layer/damping.h"
#include "compress/layer/solver.h"
#include "compress/layer/splitting.h"
#include "ops/dense/matmul.h"

namespace palmette::compress {
namespace {

/// Runs the penalty schedule and returns the last unconstrained iterate B.
at::Tensor search(const LayerProblem& problem, const Options& options, Splitting splitting) {
  constexpr int64_t kCheckEvery = 3;
  constexpr int64_t kFewestSteps = 30;
  splitting.restart();
  const at::Tensor first_mask = problem.select(splitting.proposal());
  const double kept = std::max(1.0, first_mask.count_nonzero().item<double>());
  at::Tensor mask = first_mask;
  at::Tensor checked_mask = first_mask;
  double rho = options.real("rho");
  bool growing = false;
  for (int64_t step = 1; step <= options.integer("steps"); ++step) {
    problem.heartbeat();
    splitting.step(mask, rho);
    mask = problem.select(splitting.proposal());
    if (step % kCheckEvery != 0) continue;

    const double changed = mask.bitwise_xor(checked_mask).count_nonzero().item<double>() / kept;
    checked_mask = mask;
    if (changed > 0.005) {
      growing = true;
      rho *= changed > 0.1 ? 1.3 : 1.2;
    } else if (growing) {
      if (changed == 0) break;
      rho *= 1.1;
    } else {  // The penalty is too strong for the mask to move at all.
      rho /= 5;
      if (changed > 0) {
        splitting.restart();
        mask = first_mask;
      }
    }
    rho = std::clamp(rho, 1e-6, 1e6);
    if (step > kFewestSteps && changed < 0.0003) break;
  }
  return splitting.unconstrained();
}

/// Conjugate gradients on the kept entries of all rows at once.
void polish(const at::Tensor& curvature, const at::Tensor& target, const at::Tensor& mask, const at::Tensor& x,
            int64_t steps) {
  const ops::PackedMatrix packed(curvature);
  const at::Tensor kept = mask.to(x.scalar_type());
  const auto dot = [](const at::Tensor& a, const at::Tensor& b) { return (a * b).sum(1, true); };
  const auto ratio = [](const at::Tensor& a, const at::Tensor& b) { return at::where(b > 0, a / b, 0); };
  const at::Tensor residual = ops::matmul(target - x, packed).mul_(kept);
  const at::Tensor direction = residual.clone();
  at::Tensor norm = dot(residual, residual);
  for (int64_t step = 0; step < steps; ++step) {
    const at::Tensor product = ops::matmul(direction, packed).mul_(kept);
    const at::Tensor length = ratio(norm, dot(direction, product));
    x.addcmul_(length, direction);
    residual.addcmul_(length, product, -1);
    const at::Tensor previous = std::exchange(norm, dot(residual, residual));
    direction.mul_(ratio(norm, previous)).add_(residual);
  }
}

void alps(const LayerProblem& problem, const Options& options, PrunedLayer& layer) {
  const at::Tensor curvature = problem.gram.clone();
  curvature.diagonal().add_(options.real("damping") * damping_unit(problem.gram));
  const at::Tensor norms = curvature.diagonal().sqrt() + 1e-8;
  curvature.div_(norms).div_(norms.unsqueeze(1));
  const at::Tensor target = problem.weight * norms;
  Splitting splitting(curvature, target, layer.notes);
  if (ops::SpectralSolver::suits(problem.gram)) splitting.decompose();
  const at::Tensor found = search(problem, options, std::move(splitting));
  layer.mask = problem.select(found);
  polish(curvature, target, layer.mask, found.mul_(layer.mask), options.integer("polish"));
  layer.weight = at::where(layer.mask, found / norms, 0);
}

const bool kAlpsRegistered = register_layer_solver(
    {.name = "alps",
     .summary = "Optimises the mask and the weights together, by ADMM with a growing penalty.",
     .paper = "Meng et al. 2024, arXiv:2406.07831",
     .options = {damping_option(),
                 {.name = "rho", .default_value = 0.1, .help = "First penalty.", .min = 1e-6, .max = 1e6},
                 {.name = "steps", .default_value = int64_t{300}, .help = "Most iterations.", .min = 1, .max = 1e6},
                 {.name = "polish",
                  .default_value = int64_t{10},
                  .help = "Conjugate-gradient steps on the final mask.",
                  .max = 1e6}},
     .fidelity = Fidelity::kInvariant,
     .evidence = "Matches the paper's steps, written out in PyTorch. Unlike the authors' code it selects by count, "
                 "always takes its conjugate-gradient steps, and keeps its penalty above 1e-6."},
    {.run = alps, .changes_weights = true});

}  // namespace
}  // namespace palmette::compress

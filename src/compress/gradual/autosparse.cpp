#include "compress/gradual/autosparse.h"

#include <ATen/ATen.h>

#include <numbers>

#include "compress/gradual/sparsifier.h"
#include "core/require.h"
#include "palmette/core/options.h"

namespace palmette::compress {
namespace {

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

double annealed(double spent) {
  return std::max((1 + std::cos(std::numbers::pi * spent)) / 2, 1 - logistic(12 * spent - 6));
}

const bool kAutoSparse = register_method(
    {.name = "autosparse",
     .family = kGradualFamily,
     .summary = "Each matrix learns a threshold, and weights below it get a fading share of their gradient.",
     .paper = "Kundu et al. 2023, arXiv:2304.06941",
     .options =
         with_target(0, 0.7,
                     {real_option("alpha", 0.75, "That share at first.", 0, 1),
                      real_option("first_logit", -5, "A threshold starts at its logistic function.", -100, -1e-3),
                      real_option("lr", 0.003, "The usual step of a logit.", 0, 1),
                      real_option("decay", 0, "A logit's shrinking in a step; 0 steers it to the sparsity.", 0, 1)}),
     .fidelity = Fidelity::kReconstructed,
     .evidence = "Its passes and annealing follow a third party's implementation, PQuantML, and a test checks its "
                 "gradients against their formulas. Unlike the paper, the thresholds take their own normalised steps, "
                 "and by default their decay is steered so that the sparsity follows a cubic."});

}  // namespace

Thresholds::Thresholds(Options options, Tensors weights)
    : o_(std::move(options)),
      weights_(std::move(weights)),
      logits_(at::full({std::ssize(weights_)}, o_.real("first_logit"), weights_[0].options().dtype(at::kDouble))),
      slope_sq_(logits_.new_zeros({})) {
  require(o_.real("start") < o_.real("end"),
          "autosparse learns between sparse.start and sparse.end, which must differ");
  if (o_.real("decay") > 0) {
    for (const char* key : {"sparsity", "start"}) o_.forbid(key, "the sparsity follows from sparse.decay");
  }
  for (const at::Tensor& weight : weights_) latent_.push_back(weight.clone(at::MemoryFormat::Contiguous));
  close();
}

void Thresholds::open(const Tensors& gradients, double spent, const at::Tensor& surplus) {
  const double alpha = o_.real("alpha") * annealed(spent);
  const at::Tensor slopes = at::zeros_like(logits_), thresholds = logits_.sigmoid();
  for (int64_t i = 0; i < std::ssize(weights_); ++i) {
    if (const at::Tensor& g = gradients[i]; g.defined()) {
      g.mul_(weights_[i].sign().abs_().clamp_min_(alpha));
      slopes[i].copy_(latent_[i].sign().mul_(g).sum());
    }
    weights_[i].copy_(latent_[i]);
  }
  // All the logits share one scale, so that the loss decides which matrices stay denser.
  const at::Tensor squares = slopes.mul_(-thresholds * (1 - thresholds)).square().mean();
  slope_sq_.copy_(slope_sq_.lerp(squares, 0.01).where(slope_sq_ > 0, squares));
  const at::Tensor steered = (0.05 * surplus.clamp_min(1e-9).log()).clamp(-0.01, 0.02);
  o_.real("decay") > 0 ? logits_.mul_(1 - o_.real("decay")) : logits_.mul_(1 - steered);
  logits_.addcdiv_(slopes, slope_sq_.sqrt() + 1e-300, -o_.real("lr")).clamp_(-100, -1e-3);
}

void Thresholds::close() {
  const at::Tensor thresholds = logits_.sigmoid();
  for (int64_t i = 0; i < std::ssize(weights_); ++i) {
    const at::Tensor threshold = thresholds[i].to(weights_[i].options());
    weights_[i].sub_(latent_[i].copy_(weights_[i]).clamp(-threshold, threshold));
  }
}

NamedState Thresholds::state(const std::vector<std::string>& names) const {
  NamedState all = {{"logits", logits_}, {"slope_sq", slope_sq_}};
  for (size_t i = 0; i < names.size(); ++i) all[names[i] + ".latent"] = latent_[i];
  return all;
}

}  // namespace palmette::compress

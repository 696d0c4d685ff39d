// LoRDO's inner optimizer. Adam's moments follow Q^T (G + E), and E keeps the rest. The step is
// omega Q (m / d) + (1 - omega) G / mean(d), where d = sqrt(v) + epsilon and the mean is over the rank.
// A tall matrix is transposed first, so that Q is on its shorter side.
#include "optim/rules/low_rank_adam.h"

#include <ATen/ATen.h>

#include "ops/dense/matmul.h"
#include "ops/precision.h"
#include "optim/engine/method.h"

namespace palmette::optim {
namespace {

class LowRankAdam final : public MatrixTransform {
 public:
  explicit LowRankAdam(const Options& o)
      : adam_{o.real("beta1"), o.real("beta2"), o.real("eps")},
        omega_(o.real("omega")),
        rank_(o.integer("rank")),
        may_transpose_(o.text("side") == "shorter") {}

  void prepare_matrix(Slot& slot) const override {
    const at::Tensor w = oriented(as_matrix(slot.weight));
    const int64_t rank = std::min({rank_, w.size(0), w.size(1)});
    slot.state[kProjection] = at::eye(w.size(0), rank, at::kDouble).to(w.options());
    slot.keep("error", w.sizes());
    for (const char* key : {"exp_avg", "exp_avg_sq"}) slot.keep(key, {rank, w.size(1)});
    slot.constants["betas"] = at::tensor({adam_.beta1, adam_.beta2}, at::kDouble);
  }

 private:
  [[nodiscard]] at::Tensor oriented(const at::Tensor& x) const {
    return may_transpose_ && x.size(0) > x.size(1) ? x.t() : x;
  }

  void apply_to(Slot& slot) const override {
    const at::Tensor given = as_matrix(slot.direction), g = oriented(given);
    const at::Tensor &q = slot[kProjection], &error = slot["error"];
    const at::Tensor low = ops::matmul(q.t(), error.add_(g));
    error.sub_(ops::matmul(q, low));
    const at::Tensor step = ops::matmul(q, adam_direction(adam_, slot.step, low, slot["exp_avg"], slot["exp_avg_sq"]));
    const at::Tensor scale =
        (slot["exp_avg_sq"] / bias_correction(adam_.beta2, slot.step)).sqrt_().mean(0).add_(adam_.epsilon);
    step.mul_(omega_).addcdiv_(g, scale, 1 - omega_);
    slot.direction = (g.is_same(given) ? step : step.t().contiguous()).reshape(slot.weight.sizes());
  }

  Adam adam_;
  double omega_;
  int64_t rank_;
  bool may_transpose_;
};

const bool kAdamSnsmRegistered = register_optimizer(
    {.name = "low-rank-adam",
     .summary =
         "Adam in a subspace of each hidden matrix, plus a share of the whole gradient. `lordo` moves the subspace.",
     .paper = "Jovanovic et al. 2026, arXiv:2602.04396",
     .options = with_decay(
         {rate_option(1e-3), beta_option("beta1", 0.9, "Memory of the gradient."),
          beta_option("beta2", 0.999, "Memory of the squared gradient."), epsilon_option(1e-8),
          count_option("rank", 32, "Of the subspace."),
          if_unrecorded(std::string("left"),
                        choice_option("side", {"shorter", "left"}, "Of a matrix, on which the subspace lies.")),
          real_option("omega", 0.8, "The share of the step that lies in it.", 0, 1)},
         0, "Decoupled decay."),
     .fidelity = Fidelity::kReconstructed,
     .evidence = "Rebuilt from a published summary of the paper. The side, the first subspace and the rotation of the "
                 "moments follow a co-author's development code, but a square matrix is projected from the left. It "
                 "matches those formulas, written out in PyTorch."},
    [](const Options& o, Role role) -> Rule {
      const Link decay = decay_for(o, role, Decay::kDecoupled);
      if (role == Role::kHidden) return {"low-rank-adam", o.real("lr"), {decay, std::make_shared<LowRankAdam>(o)}};
      return {"adamw", o.real("lr"), {decay, adam({o.real("beta1"), o.real("beta2"), o.real("eps")})}};
    });

}  // namespace

at::Tensor leading_projection(const at::Tensor& change, const at::Tensor& old) {
  if (old.dim() == 3) {
    Tensors each;
    for (int64_t i = 0; i < old.size(0); ++i) each.push_back(leading_projection(change[i], old[i]));
    return at::stack(each);
  }
  const double size = change.norm().item<double>();
  if (!std::isfinite(size) || size == 0) return old.clone();
  const at::Tensor matrix = as_matrix(change).to(old);
  return std::get<0>(at::linalg_svd(matrix.size(0) == old.size(0) ? matrix : matrix.t(), false))
      .narrow(1, 0, old.size(1))
      .contiguous();
}

void change_projection(const NamedState& slot, const at::Tensor& projection) {
  const ops::FullPrecision precision;
  const at::Tensor rotation = projection.mT().matmul(slot.at(kProjection));
  const at::Tensor &mean = slot.at("exp_avg"), &squares = slot.at("exp_avg_sq");
  const auto gathered = [&](int64_t moment) {
    return bias_correction(slot.at("betas")[moment].item<double>(),
                           std::max<int64_t>(1, slot.at("step").item<int64_t>()));
  };
  const double scale = gathered(1) / std::pow(gathered(0), 2);  // Takes m^2 to the units of v.
  const at::Tensor variance = squares.addcmul(mean, mean, -scale).clamp_min_(0);
  mean.copy_(rotation.matmul(mean));
  squares.copy_(rotation.square().matmul(variance).addcmul_(mean, mean, scale));
  slot.at(kProjection).copy_(projection);
}

}  // namespace palmette::optim

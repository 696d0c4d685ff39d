// Forms of Adam for ranks that seldom agree, and so see noisier gradients.
#include <ATen/ATen.h>

#include "core/require.h"
#include "optim/engine/method.h"

namespace palmette::optim {
namespace {

/// u = ((1 - the omegas) g + sum of omega m) / (sqrt(v) + epsilon), with m and v corrected for their zero start.
/// ADOPT instead divides g by the root of the v before it, and clamps that, before it enters any m.
/// Its v starts at the first g^2, and is stored times Adam's correction, so that both forms read it alike.
class QuasiHyperbolic final : public TensorTransform {
 public:
  explicit QuasiHyperbolic(const Options& o)
      : beta2_(o.real("beta2")), epsilon_(o.real("eps")), adopt_(o.flag("adopt")) {
    moments_.push_back({"exp_avg", o.real("beta1"), o.real("omega")});
    if (o.real("fast_omega") > 0) moments_.push_back({"fast_avg", o.real("fast_beta"), o.real("fast_omega")});
    if (o.real("fast_omega") == 0) o.forbid("fast_beta", "fast_omega is 0");
    rest_ = 1 - o.real("omega") - o.real("fast_omega");
    require(rest_ > -1e-12, "qh-adam: omega and fast_omega add up to more than 1");
  }

  void prepare(Slot& slot) const override {
    for (const Moment& m : moments_) slot.keep(m.key);
    slot.keep("exp_avg_sq");
  }

  [[nodiscard]] bool elementwise() const override { return true; }

 private:
  struct Moment {
    std::string key;
    double beta, omega;
  };

  [[nodiscard]] at::Tensor root(const Slot& slot, int64_t step) const {
    return (slot["exp_avg_sq"] / bias_correction(beta2_, std::max<int64_t>(1, step))).sqrt_();
  }

  void apply_to(Slot& slot) const override {
    const at::Tensor g = slot.direction;
    const double most = std::pow(slot.step - 1, 0.25);
    const at::Tensor input = adopt_ ? (g / root(slot, slot.step - 1).clamp_min_(epsilon_)).clamp_(-most, most) : g;
    const double now = bias_correction(beta2_, slot.step), before = bias_correction(beta2_, slot.step - 1);
    const bool rescales = adopt_ && slot.step > 1;
    slot["exp_avg_sq"]
        .mul_(rescales ? beta2_ * now / before : beta2_)
        .addcmul_(g, g, (1 - beta2_) * (rescales ? now : 1));
    slot.direction = input * rest_;
    for (const auto& [key, beta, omega] : moments_)
      slot.direction.add_(slot[key].lerp_(input, 1 - beta), adopt_ ? omega : omega / bias_correction(beta, slot.step));
    if (!adopt_) slot.direction.div_(root(slot, slot.step).add_(epsilon_));
  }

  double beta2_, epsilon_, rest_;
  bool adopt_;
  std::vector<Moment> moments_;
};

/// Each step looks ahead from m and v with its own gradient, but they advance only by a window's mean.
class Accumulating final : public TensorTransform {
 public:
  explicit Accumulating(const Options& o)
      : adam_{o.real("beta1"), o.real("beta2"), o.real("eps")}, window_(o.integer("window")) {}

  void prepare(Slot& slot) const override {
    for (const char* key : {"exp_avg", "exp_avg_sq", "window_mean"}) slot.keep(key);
  }

  [[nodiscard]] bool elementwise() const override { return true; }

 private:
  void apply_to(Slot& slot) const override {
    const at::Tensor g = slot.direction, &m = slot["exp_avg"], &v = slot["exp_avg_sq"], &mean = slot["window_mean"];
    slot.direction = adam_direction(adam_, (slot.step + window_ - 1) / window_, g, m.clone(), v.clone());
    mean.add_(g, 1 / static_cast<double>(window_));
    if (slot.step % window_ != 0) return;
    m.lerp_(mean, 1 - adam_.beta1);
    v.mul_(adam_.beta2).addcmul_(mean, mean, 1 - adam_.beta2);
    mean.zero_();
  }

  Adam adam_;
  int64_t window_;
};

const bool kQuasiHyperbolic = register_optimizer(
    {.name = "qh-adam",
     .summary = "Adam along a mix of the gradient and one or two momenta: the inner optimizer of `mt-dao`.",
     .paper = "Ma and Yarats 2019, arXiv:1810.06801; Iacob et al. 2025, arXiv:2510.05361",
     .options = with_decay(
         {rate_option(1e-3), beta_option("beta1", 0.999, "Memory of the slow momentum."),
          beta_option("beta2", 0.9999, "Memory of the squared gradient."), epsilon_option(1e-8),
          real_option("omega", 0.95, "The slow momentum's share of the step.", 0, 1),
          beta_option("fast_beta", 0.9, "Memory of the fast one."), real_option("fast_omega", 0, "Its share.", 0, 1),
          flag_option("adopt", false, "Normalise each gradient first, as ADOPT does.")},
         0, "Decoupled decay."),
     .fidelity = Fidelity::kInvariant,
     .evidence = "Matches its formulas, written out in PyTorch, in the plain and the ADOPT form. The plain one "
                 "corrects its moments for their zero start.",
     .class_name = "QHAdam"},
    [](const Options& o, Role role) -> Rule {
      return {"qh-adam", o.real("lr"), {decay_for(o, role, Decay::kDecoupled), std::make_shared<QuasiHyperbolic>(o)}};
    });

const bool kAccumulating = register_optimizer(
    {.name = "accum-adam",
     .summary = "Adam whose moments advance by the mean of several gradients: that of `decentralized-adam`.",
     .paper = "Wang, Zhang, Wu and Johansson 2024, arXiv:2410.11998",
     .options = with_decay({rate_option(1e-3), beta_option("beta1", 0.9, "Memory of the gradient."),
                            beta_option("beta2", 0.999, "Memory of the squared gradient."), epsilon_option(1e-8),
                            count_option("window", 4, "Gradients in each mean.")},
                           0, "Decoupled decay."),
     .fidelity = Fidelity::kInvariant,
     .evidence = "Matches its formulas, written out in PyTorch."},
    [](const Options& o, Role role) -> Rule {
      return {"accum-adam", o.real("lr"), {decay_for(o, role, Decay::kDecoupled), std::make_shared<Accumulating>(o)}};
    });

}  // namespace
}  // namespace palmette::optim

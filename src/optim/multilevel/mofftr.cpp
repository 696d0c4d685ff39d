// The multilevel objective-function-free trust-region method. docs/guides/multilevel.md has the steps.
#include <ATen/ATen.h>

#include "nn/transfer.h"
#include "optim/multilevel/hierarchy.h"
#include "optim/multilevel/submodels.h"

namespace palmette::optim {
namespace {

class Mofftr final : public Multilevel {
 public:
  explicit Mofftr(const SolverSetup& setup)
      : Multilevel(setup, setup.options.real("first_weight")), adagrad_(setup.options.text("weights") == "adagrad") {
    setup.require_unbounded("mofftr");
    setup.options.forbid(adagrad_ ? "growth" : "power", "the weights are of the other type");
    if (setup.inner) setup.options.forbid("curvature", "the smoother takes the steps");
    for (const Level& level : levels_) {
      norms_.push_back(level.transfer ? nn::norm_bound(level.transfer->prolongation) : 1);
      iterations_.push_back(&number(fmt::format("level{}.iterations", iterations_.size())));
    }
  }

 private:
  struct Visit {
    ProblemPtr f;
    at::Tensor x;
    at::Tensor memory;  ///< The sum of squared gradients, or their largest magnitude.
    double* iterations;
    size_t level;
    double leash = INFINITY;  ///< How far it may move the level above.
    at::Tensor gradient;
    SecantSteps* secants = nullptr;
  };

  [[nodiscard]] double option(const char* name) const { return setup_.options.real(name); }

  [[nodiscard]] at::Tensor weights_of(const Visit& v) const {
    return adagrad_ ? v.memory.pow(option("power")) : v.memory * std::pow(*v.iterations, option("growth"));
  }

  void remember(Visit& v) const {
    v.gradient = v.f->gradient(v.x);
    adagrad_ ? v.memory.addcmul_(v.gradient, v.gradient) : v.memory.clamp_min_(v.gradient.abs());
    ++*v.iterations;
  }

  /// Undefined if it is refused.
  at::Tensor recursive_step(const Visit& v, const at::Tensor& weights, double radius) {
    const Level& level = levels_[v.level + 1];
    const at::Tensor gradient = level.pull(v.gradient);
    const double leash = option("reach") * radius;
    // The level above's weights, raised where the first step would go beyond the leash.
    const at::Tensor first = level.restrict_weights(weights);
    first.mul_(std::max(1.0, factor_ * option("lr") * norms_[v.level + 1] * length(gradient / first) / leash));
    const bool admitted = leash > 0 && dot_product(gradient, gradient / first) >=
                                           option("admission") * dot_product(v.gradient, v.gradient / weights);
    ++*(admitted ? level.admitted : level.refused);
    if (!admitted) return {};
    const at::Tensor start = level.restrict(v.x);
    double iterations = 1;
    Visit below{coherent(level.model(v.f, v.x, start), start, gradient, {}),
                start.clone(),
                adagrad_ ? first.pow(1 / option("power")) : first,
                &iterations,
                v.level + 1,
                leash,
                gradient,
                level.secants.get()};
    if (level.secants) level.secants->begin_visit();
    at::Tensor step = at::zeros_like(v.x);
    const std::vector<Move> plan = moves(below.level, false);
    for (size_t i = 0; i < plan.size(); ++i) {
      if (i > 0) remember(below);
      const at::Tensor further = level.prolong(below.x.add_(step_of(below, plan[i])) - start);
      if (!(length(further) <= leash * (1 + 1e-6))) break;
      step = further;
    }
    return step;
  }

  at::Tensor step_of(const Visit& v, Move move) {
    const at::Tensor weights = weights_of(v), step = v.gradient / weights * (-factor_ * option("lr"));
    step.mul_(std::min(1.0, 2 * v.leash / (norms_[v.level] * length(step))));
    if (at::Tensor coarse = move == Move::kRecurse ? recursive_step(v, weights, length(step)) : at::Tensor();
        coarse.defined())
      return guarded(*v.f, v.x, coarse, levels_[v.level + 1].secants.get());
    if (v.secants != nullptr) {
      const at::Tensor longer = v.secants->step(v.x, v.gradient, step);
      return longer * std::min(1.0, v.leash / (norms_[v.level] * length(longer)));
    }
    if (const auto& smoother = levels_[v.level].smoother) return smoothed(*smoother, v.f, v.x);
    const double bend = setup_.options.flag("curvature") ? v.f->curvature(v.x, v.gradient, step) : 0;
    return bend > 0 ? step * std::min(1.0, -dot_product(v.gradient, step) / bend) : step;
  }

  double cycle(size_t level, const ProblemPtr& f, const at::Tensor& x, const at::Tensor& weights) override {
    Visit v{f, x, weights, iterations_[level], level};
    for (const Move move : moves(level, true)) {
      remember(v);
      if (!std::isfinite(length(v.gradient))) break;
      x.add_(step_of(v, move));
    }
    return length(v.gradient);
  }

  bool adagrad_;
  std::vector<double> norms_;
  std::vector<double*> iterations_;
};

const bool kMofftr = register_solver(
    {.name = "mofftr",
     .summary = "Multilevel AdaGrad with a trust region between levels, for problems without bounds.",
     .paper = "Gratton, Kopanicakova and Toint 2023, arXiv:2302.07049",
     .options = with_levels(
         {real_option("lr", 1, "Multiplies the radius |g| / w. The paper has 1; networks need less.", 1e-30),
          choice_option("weights", {"adagrad", "divergent"}, "w from the sum of g^2, or from the largest |g|."),
          real_option("first_weight", 0.01, "Where that sum or largest value starts.", 1e-30),
          real_option("power", 0.5, "For adagrad: w is the sum to this power.", 0.01, 0.99),
          real_option("growth", 0.1, "For divergent: w grows as the iteration to this power.", 0, 0.99),
          flag_option("curvature", false, "Shorten each step by the curvature along it, for one more gradient."),
          real_option("admission", 0.01, "The share of the predicted decrease that a visit must promise.", 0, 1),
          real_option("reach", 5, "A visit moves the level above by at most this many of its radii.", 1)},
         0),
     .fidelity = Fidelity::kReconstructed,
     .evidence = "Only the paper's abstract was at hand, so the steps are rebuilt from what it promises; it restricts "
                 "gradients by the unscaled transpose of the prolongation. On one level it follows torch.optim.Adagrad "
                 "to 1e-12.",
     .class_name = "MOFFTR"},
    [](const SolverSetup& setup) { return std::make_unique<Mofftr>(setup); });

}  // namespace
}  // namespace palmette::optim

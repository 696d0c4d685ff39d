// AdaGrad as a trust-region method with bounds and curvature, on one level, several, or subdomains. It never asks for
// the objective's value. docs/guides/multilevel.md has the steps.
#include <ATen/ATen.h>

#include "nn/transfer.h"
#include "ops/fields/trust_box.h"
#include "optim/multilevel/hierarchy.h"
#include "optim/multilevel/schwarz.h"
#include "optim/multilevel/submodels.h"

namespace palmette::optim {
namespace {

using ops::TrustBox;

class Adagb2 final : public Multilevel {
 public:
  explicit Adagb2(const SolverSetup& setup)
      : Multilevel(setup, setup.options.real("first_weight")), curvature_(setup.options.flag("curvature")) {
    if (setup.inner) {
      for (const char* key : {"lr", "curvature"}) setup.options.forbid(key, "the smoother takes the steps");
    }
    if (!setup.options.values().contains("subdomains")) return;
    const Schwarz& schwarz = schwarz_.emplace(setup, setup.options.text("variant"), counter("subdomains.work"),
                                              counter("subdomains.longest"));
    admitted_ = &counter("subdomains.admitted");
    refused_ = &counter("subdomains.refused");
    for (const Schwarz::Part& part : schwarz.parts())
      smoothers_.push_back(make_smoother(on_subdomain(setup.problem, setup.x, part.subdomain), part.of(setup.x)));
  }

  [[nodiscard]] NamedState own_state() override {
    NamedState all;
    for (size_t i = 0; schwarz_ && i < smoothers_.size() && smoothers_[i]; ++i) {
      if (!schwarz_->runs_here(i)) continue;
      for (const auto& [name, tensor] : smoothers_[i]->state()) all[fmt::format("subdomain{}.{}", i, name)] = tensor;
    }
    return all;
  }

  [[nodiscard]] Metrics counters() const override {
    Metrics all = Multilevel::counters();
    if (!schwarz_) return all;
    all["parallel_work"] = all["work"] + all["subdomains.longest"];
    for (const char* key : {"work", "admitted", "refused"}) all[key] += all[std::string("subdomains.") + key];
    return all;
  }

 private:
  /// A level or a subdomain while it is being worked on.
  struct Visit {
    ProblemPtr f;
    at::Tensor x, weights;
    Bounds bounds;
    Solver* smoother = nullptr;
    size_t level = 0;
    at::Tensor gradient;
    TrustBox box;
    SecantSteps* secants = nullptr;
  };

  [[nodiscard]] double option(const char* name) const { return setup_.options.real(name); }

  void probe(Visit& v) const {
    v.box = ops::trust_box(v.x, v.gradient, v.weights, v.bounds.lower, v.bounds.upper, factor_ * option("lr"));
  }

  /// The first iteration below: its weights grow until its radius is within a multiple of the one above.
  void enter(Visit& v, const TrustBox& above) const {
    const at::Tensor before = v.weights.clone();
    probe(v);
    const double excess = v.box.radius / (option("reach") * above.radius);
    if (!(excess > 1)) return;
    const at::Tensor wanted = v.weights * excess;  // Probing adds d^2 again, so that is taken off.
    v.weights = (wanted.square() - v.weights.square() + before.square()).sqrt();
    probe(v);
  }

  /// It leaves alone the variables that a bound holds.
  [[nodiscard]] static at::Tensor secant_step(const Visit& v) {
    if (!v.bounds.any()) return v.secants->step(v.x, v.gradient, v.box.step);
    const at::Tensor is_free = v.box.step != 0;
    return (v.secants->step(v.x, v.gradient * is_free, v.box.step) * is_free)
        .clamp_(v.bounds.lower - v.x, v.bounds.upper - v.x);
  }

  [[nodiscard]] at::Tensor taylor_step(const Visit& v) const {
    if (v.secants != nullptr) return secant_step(v);
    if (v.smoother != nullptr) return smoothed(*v.smoother, v.f, v.x);
    const double bend = curvature_ ? v.f->curvature(v.x, v.gradient, v.box.step) : 0;
    return bend > -v.box.slope ? v.box.step * (-v.box.slope / bend) : v.box.step;
  }

  /// Undefined if it is refused.
  at::Tensor recursive_step(const Visit& v) {
    const Level& level = levels_[v.level + 1];
    const at::Tensor start = level.restrict(v.x);
    Visit below{
        .x = start.clone(),
        .weights = level.restrict_weights(v.weights),
        .bounds = level.transfer ? nn::coarse_bounds(level.transfer->prolongation, v.bounds, v.x, start) : v.bounds,
        .smoother = level.smoother.get(),
        .level = v.level + 1,
        .gradient = level.pull(v.gradient),
        .secants = level.secants.get()};
    enter(below, v.box);
    const bool admitted = below.box.gain > 0 && below.box.gain >= option("admission") * v.box.gain;
    ++*(admitted ? level.admitted : level.refused);
    if (!admitted) return {};
    if (level.secants) level.secants->begin_visit();
    below.f = coherent(level.model(v.f, v.x, start), start, below.gradient, below.bounds);
    run_below(below, moves(below.level, false));
    return level.prolong(below.x - start);
  }

  at::Tensor schwarz_step(const Schwarz& schwarz, const Visit& v) {
    std::vector<Visit> visits;
    double gain = 0;
    for (const Schwarz::Part& part : schwarz.parts()) {
      Visit& local = visits.emplace_back(Visit{.x = part.of(v.x),
                                               .weights = part.of(v.weights),
                                               .bounds = schwarz.bounds_of(part, v.bounds, v.x),
                                               .smoother = smoothers_[visits.size()].get(),
                                               .gradient = part.of(v.gradient) * part.restricting});
      enter(local, v.box);
      gain += local.box.gain;
    }
    const bool admitted = gain > 0 && gain >= option("admission") * v.box.gain;
    ++*(admitted ? admitted_ : refused_);
    if (!admitted) return {};
    const std::vector local_moves(setup_.options.integer("local_steps"), Move::kSmooth);
    return schwarz.added(levels_[0].plain, v.x, needs_values(),
                         [&](size_t i, const ProblemPtr& f, const at::Tensor& y) {
                           visits[i].f = coherent(f, y, visits[i].gradient, visits[i].bounds);
                           run_below(visits[i], local_moves);
                           y.copy_(visits[i].x);
                         });
  }

  at::Tensor step_of(const Visit& v, Move move) {
    at::Tensor step;
    if (move == Move::kRecurse) step = recursive_step(v);
    if (move == Move::kSchwarz && schwarz_) step = schwarz_step(*schwarz_, v);
    if (!step.defined()) return taylor_step(v);
    return guarded(*v.f, v.x, step, move == Move::kRecurse ? levels_[v.level + 1].secants.get() : nullptr);
  }

  /// It ends early once the way so far would keep too little of the first step's linear decrease.
  void run_below(Visit& v, const std::vector<Move>& plan) {
    const at::Tensor first_gradient = v.gradient;
    double first = 0, sum = 0;
    for (size_t i = 0; i < plan.size(); ++i) {
      if (i > 0) {
        v.gradient = v.f->gradient(v.x);
        probe(v);
      }
      const at::Tensor step = step_of(v, plan[i]);
      sum += dot_product(first_gradient, step);
      if (i == 0 || (v.secants != nullptr && v.secants->is_on_first_step())) first = sum;
      if (!std::isfinite(sum) || (i > 0 && option("exit") > 0 && sum > option("exit") * first)) return;
      v.bounds.enforce(v.x.add_(step));
    }
  }

  double cycle(size_t level, const ProblemPtr& f, const at::Tensor& x, const at::Tensor& weights) override {
    Visit v{f, x, weights, f->bounds(), levels_[level].smoother.get(), level};
    for (const Move move : moves(level, true)) {
      v.gradient = f->gradient(x);
      probe(v);
      if (!std::isfinite(v.box.descent)) break;
      v.bounds.enforce(x.add_(step_of(v, move)));
    }
    return v.box.descent;
  }

  bool curvature_;
  std::optional<Schwarz> schwarz_;
  std::vector<std::shared_ptr<Solver>> smoothers_;
  double *admitted_ = nullptr, *refused_ = nullptr;
};

std::vector<OptionInfo> single_options() {
  return {real_option("lr", 1, "Multiplies the radius |d| / w. The papers have 1; networks need less.", 1e-30),
          real_option("first_weight", 0.01, "Where each w starts.", 1e-30),
          flag_option("curvature", false, "Shorten each step by the curvature along it, for one more gradient.")};
}

std::vector<OptionInfo> recursive_options(int64_t levels) {
  std::vector<OptionInfo> own = single_options();
  own.insert(own.end(),
             {real_option("admission", 0.95, "The share of the predicted decrease that a visit must promise.", 0, 1),
              real_option("reach", 10, "A visit's first radius is at most this many times the one above.", 1e-3),
              real_option("exit", 0.95, "A visit ends below this share of its first decrease; 0 for never.", 0, 1)});
  return with_levels(own, levels);
}

std::vector<OptionInfo> schwarz_options() {
  std::vector<OptionInfo> own = with_subdomains(recursive_options(1), 0);
  own.insert(own.end(), {variant_option(), count_option("local_steps", 10, "On each subdomain.", 1, 1e6)});
  return own;
}

bool register_adagb2(MethodInfo info) {
  return register_solver(std::move(info), [](const SolverSetup& setup) { return std::make_unique<Adagb2>(setup); });
}

constexpr const char* kRecursivePaper = "Gratton, Kopanicakova and Toint 2025, arXiv:2507.11513";

const bool kSingle =
    register_adagb2({.name = "adagb2",
                     .summary = "AdaGrad with exact bounds and optional curvature.",
                     .paper = "Bellavia, Gratton, Morini and Toint 2025, arXiv:2505.06374",
                     .options = single_options(),
                     .fidelity = Fidelity::kInvariant,
                     .evidence = "Without bounds it follows torch.optim.Adagrad to 1e-12, and with them it finds the "
                                 "solution that projected gradients do. The option lr is not in the paper.",
                     .class_name = "ADAGB2"});
const bool kLevels = register_adagb2(
    {.name = "ml-adagb2",
     .summary = "Cycles of ADAGB2, or of any smoother, over coarser problems.",
     .paper = kRecursivePaper,
     .options = recursive_options(0),
     .fidelity = Fidelity::kReconstructed,
     .evidence = "Only the paper's abstract was at hand, so the steps are rebuilt from what it promises; a visit's "
                 "first radius is limited by the fine radius, not the fine step. Tests check that its coarse models "
                 "are coherent and keep the bounds, and that it solves obstacle problems.",
     .class_name = "MLADAGB2"});
const bool kSubdomains = register_adagb2(
    {.name = "dd-adagb2",
     .summary = "ADAGB2 on subdomains at once, with optional coarse levels.",
     .paper = kRecursivePaper,
     .options = schwarz_options(),
     .fidelity = Fidelity::kReconstructed,
     .evidence = "Only the paper's abstract was at hand, so the steps are rebuilt from what it promises. Tests check "
                 "each Schwarz variant against its textbook system, and that it solves an obstacle problem.",
     .class_name = "DDADAGB2"});

}  // namespace
}  // namespace palmette::optim

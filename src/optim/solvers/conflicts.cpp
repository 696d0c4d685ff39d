// Gradients of several losses lose the parts by which they oppose each other, and are then added.
#include <ATen/ATen.h>

#include <numbers>

#include "core/random.h"
#include "core/require.h"
#include "optim/solvers/rule_driver.h"

namespace palmette::optim {
namespace {

at::Tensor products_of(const at::Tensor& rows) { return rows.mm(rows.t()).to(at::kCPU, at::kDouble); }

class PcGrad final : public RuleDriver {
 public:
  explicit PcGrad(const SolverSetup& setup) : RuleDriver("pcgrad", setup), terms_(setup.required_terms("pcgrad")) {}

 private:
  /// Each projected gradient is a mixture of the first ones, so only their products are needed.
  at::Tensor direction(const Metered& f, const at::Tensor& x) override {
    const at::Tensor gradients = slopes_of(terms_, f, x).gradients, products = products_of(gradients);
    const at::Tensor mixtures = at::eye(gradients.size(0), at::kDouble);
    const auto dot = products.accessor<double, 2>();
    Random random(static_cast<uint64_t>(++steps_));
    for (int64_t i = 0; i < gradients.size(0); ++i) {
      auto own = mixtures.accessor<double, 2>()[i];
      for (const int64_t j : random.permutation(gradients.size(0))) {
        const double along = std::inner_product(own.data(), own.data() + own.size(0), dot[j].data(), 0.0);
        if (j != i && along < 0 && dot[j][j] > 0) own[j] -= along / dot[j][j];
      }
    }
    return gradients.t().mv(mixtures.sum(0).to(x));
  }

  std::vector<LossTerm> terms_;
  double& steps_ = number("steps");
};

class GCond final : public RuleDriver {
 public:
  explicit GCond(const SolverSetup& setup)
      : RuleDriver("gcond", setup),
        o_(setup.options),
        terms_(setup.required_terms("gcond", o_.integer("accumulation") > 1 ? 3 : 2)),
        epsilon_(o_.real("eps")),
        critical_(o_.real("critical")),
        main_(o_.real("main")),
        weak_(o_.real("weak")) {
    const int64_t count = std::ssize(terms_);
    if (!o_.flag("smooth")) o_.forbid("power", "smooth is false");
    require(critical_ <= main_ && main_ <= weak_, "gcond needs critical <= main <= weak, and has {}, {} and {}",
            critical_, main_, weak_);
    const int64_t accumulation = o_.integer("accumulation");
    require(!o_.flag("stochastic") || accumulation % count == 0,
            "gcond's stochastic mode gives each of the {0} losses as many steps, so accumulation must be a multiple of "
            "{0}, and is {1}",
            count, accumulation);
    if (accumulation > 1) {
      sums_ = keep("sums", setup.x.new_zeros({count, setup.x.numel()}));
      gathered_ = &number("gathered");
    }
    previous_ = keep("previous", setup.x.new_zeros({count, setup.x.numel()}));
    mean_ = keep("mean", at::zeros_like(setup.x));
    norms_ = keep("norms", at::ones({count}, at::kDouble));
  }

 private:
  static constexpr double kQuarter = std::numbers::pi / 2;

  /// The gradients stay mixtures of the first ones, so the contests need only these small matrices.
  struct Field {
    at::Tensor mixtures, products, with_previous, previous_lengths;
  };

  /// Each loss's gradient, or at the last of `accumulation` steps its mean. The stochastic mode takes the losses in
  /// turn.
  at::Tensor accumulated(const Metered& f, const at::Tensor& x) {
    if (!sums_.defined()) return slopes_of(terms_, f, x).gradients;
    const int64_t steps = o_.integer("accumulation"), done = std::llround(*gathered_);
    const int64_t each = o_.flag("stochastic") ? steps / std::ssize(terms_) : steps;
    const auto only = o_.flag("stochastic") ? std::optional(terms_[done / each].name) : std::nullopt;
    const at::Tensor gradients = slopes_of(terms_, f, x, only).gradients;
    if (done == 0) sums_.zero_();
    sums_.add_(gradients, 1 / static_cast<double>(each));
    *gathered_ = static_cast<double>((done + 1) % steps);
    return done + 1 == steps ? sums_ : gradients;
  }

  [[nodiscard]] bool is_gathering() const override { return gathered_ != nullptr && *gathered_ > 0; }

  at::Tensor direction(const Metered& f, const at::Tensor& x) override {
    const at::Tensor g = accumulated(f, x);
    if (is_gathering()) return g.sum(0);
    const Field field{at::eye(g.size(0), at::kDouble), products_of(g), g.mm(previous_.t()).to(norms_),
                      previous_.norm(2, 1).to(norms_)};
    norms_.lerp_(field.products.diagonal().sqrt(), 1 - o_.real("norm_beta")).clamp_min_(epsilon_);
    for (int64_t contests = 0; contests < 2 * g.size(0) && resolve_worst(field);) ++contests;
    at::mm_out(previous_, field.mixtures.to(g), g);
    return mean_.lerp_(previous_.sum(0), 1 - o_.real("beta")) /
           bias_correction(o_.real("beta"), std::llround(++steps_));
  }

  bool resolve_worst(const Field& field) {
    const at::Tensor& products = field.products;
    const auto dot = products.accessor<double, 2>();
    std::tuple<double, int64_t, int64_t> worst{weak_, 0, 0};
    for (int64_t i = 0; i < dot.size(0); ++i) {
      for (int64_t j = i + 1; j < dot.size(0); ++j) {
        if (std::min(dot[i][i], dot[j][j]) >= epsilon_)
          worst = std::min(worst, {dot[i][j] / (std::sqrt(dot[i][i] * dot[j][j]) + epsilon_), i, j});
      }
    }
    auto [cosine, winner, loser] = worst;
    if (winner == loser) return false;
    const bool smooth = o_.flag("smooth");
    if ((smooth || cosine < main_) && !first_wins(field, winner, loser)) std::swap(winner, loser);
    const double angle = angle_of(cosine), product = dot[winner][loser];
    const double of_winner = smooth ? std::sin(angle) : (cosine < main_ ? 0 : 1);
    const double of_loser = smooth ? std::sin(std::min(angle, kQuarter)) : 1;
    const double from_winner = of_winner * product / (dot[loser][loser] + epsilon_),
                 from_loser = of_loser * product / (dot[winner][winner] + epsilon_);
    const double left = !smooth && cosine < critical_ ? 0 : 1;
    for (const at::Tensor& matrix : {field.mixtures, field.with_previous, products, products.t()}) {
      auto rows = matrix.accessor<double, 2>();
      for (int64_t k = 0; k < rows.size(1); ++k) {
        const double won = rows[winner][k], lost = rows[loser][k];
        rows[winner][k] = won - from_winner * lost;
        rows[loser][k] = left * (lost - from_loser * won);
      }
    }
    return true;
  }

  [[nodiscard]] double angle_of(double cosine) const {
    if (cosine <= critical_ && cosine < main_) return 2 * kQuarter;
    if (cosine >= main_) return kQuarter * (1 - (cosine - main_) / (weak_ - main_ + epsilon_));
    return kQuarter *
           (1 + std::pow(std::min(1.0, (cosine - main_) / (critical_ - main_ + epsilon_)), o_.real("power")));
  }

  /// The steadier and stronger one wins, unless it has won all the latest contests.
  bool first_wins(const Field& field, int64_t i, int64_t j) {
    const auto size = [&](int64_t k) { return std::sqrt(field.products[k][k].item<double>()); };
    const auto strength = [&](int64_t k) { return size(k) / (norms_[k].item<double>() + epsilon_); };
    const auto score = [&](int64_t k) {
      const double stability =
          field.with_previous[k][k].item<double>() / (size(k) * field.previous_lengths[k].item<double>() + epsilon_);
      return std::lerp(strength(k) / (strength(i) + strength(j) + epsilon_), std::max(0.0, stability),
                       o_.real("stability"));
    };
    const int64_t window = o_.integer("window"), champion = std::llround(champion_);
    const bool dominant = window > 0 && std::llround(streak_) >= window && (champion == i || champion == j);
    const int64_t winner = (dominant ? champion == j : score(i) >= score(j)) ? i : j;
    streak_ = winner == champion ? streak_ + 1 : 1;
    champion_ = static_cast<double>(winner);
    return winner == i;
  }

  Options o_;
  std::vector<LossTerm> terms_;
  double epsilon_, critical_, main_, weak_;
  at::Tensor previous_, mean_, norms_, sums_;
  double* gathered_ = nullptr;
  double &steps_ = number("steps"), &champion_ = number("champion"), &streak_ = number("streak");
};

const bool kPcGrad =
    register_solver({.name = "pcgrad",
                     .summary = "Projects each loss's gradient off those that oppose it, before any optimizer.",
                     .paper = "Yu et al. 2020, arXiv:2001.06782",
                     .options = {base_option("adamw"), memory_option("the losses' gradients")},
                     .fidelity = Fidelity::kInvariant,
                     .evidence = "Matches the paper's projections, written out in PyTorch, for two and three losses.",
                     .class_name = "PCGrad"},
                    [](const SolverSetup& setup) { return std::make_unique<PcGrad>(setup); });

const bool kGCond = register_solver(
    {.name = "gcond",
     .summary = "Settles the worst conflicts between the losses' gradients by contests, before any optimizer.",
     .paper = "Limarenko and Studenikina 2025, arXiv:2509.07252",
     .options = {base_option("adamw"), real_option("beta", 0.85, "Memory of the resolved gradient.", 0, 0.999999),
                 flag_option("smooth", true, "Project by a smooth angle, rather than by zones of the cosine."),
                 count_option("accumulation", 1, "Steps whose gradients are averaged for each update."),
                 flag_option("stochastic", false, "Each of those steps takes the gradient of only one loss."),
                 real_option("weak", 0, "The cosine below which two gradients conflict.", -1, 1),
                 real_option("main", -0.5, "That below which the winner gives up less than the loser.", -1, 1),
                 real_option("critical", -0.8, "That below which the winner gives up nothing.", -1, 1),
                 real_option("power", 2, "Of the angle's rise between the cosines main and critical.", 1e-3, 1e3),
                 real_option("stability", 0.8, "Its share of a contest's score; the rest is strength.", 0, 1),
                 count_option("window", 3, "Wins in a row after which a loss must lose; 0 for no limit.", 0),
                 real_option("norm_beta", 0.95, "Memory of each gradient's norm.", 0, 0.999999),
                 real_option("eps", 1e-8, "Keeps a divisor from zero. A smaller squared norm is in no conflict.",
                             1e-300),
                 memory_option("the losses' gradients")},
     .fidelity = Fidelity::kCode,
     .evidence =
         "Follows recorded trajectories of the authors' code to 1e-9 in float64. A step is one of its micro-batches.",
     .class_name = "GCond"},
    [](const SolverSetup& setup) { return std::make_unique<GCond>(setup); });

}  // namespace
}  // namespace palmette::optim

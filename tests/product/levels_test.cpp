#include <ATen/Parallel.h>

#include "domains/pde/grids/grid_problem.h"
#include "domains/tabular/cross_entropy_problem.h"
#include "nn/point_network.h"
#include "nn/transfer.h"
#include "optim/multilevel/submodels.h"
#include "optim/solvers/solver.h"
#include "support/support.h"

namespace palmette::testing {
namespace {

using nn::apply;
using pde::GridProblem;

/// A loaded square with a zero boundary, over a flat obstacle.
ProblemPtr obstacle(int64_t side, double floor) {
  const auto source = [floor](const std::vector<int64_t>& nodes) {
    const at::Tensor inside =
        at::constant_pad_nd(at::ones({nodes[0] - 2, nodes[1] - 2}, at::kDouble), {1, 1, 1, 1}).flatten();
    const double h = 1 / static_cast<double>(nodes[0] - 1);
    return GridProblem::Data{nodes, {h, h}, inside * (-8 * h * h), {inside * floor, inside * 1e3}};
  };
  return std::make_shared<GridProblem>(source({side, side}), false, source);
}

std::unique_ptr<optim::Solver> solver(const std::string& name, const Settings& own, const ProblemPtr& f,
                                      const at::Tensor& x) {
  Settings settings;
  for (const auto& [key, value] : own) settings[fmt::format("{}.{}", name, key)] = value;
  return optim::make_solver(name, {Options(name, settings), f, x});
}

at::Tensor solved(const std::string& name, Settings settings, const ProblemPtr& f, int steps) {
  settings.insert({{"curvature", "true"}, {"first_weight", "1"}});
  at::Tensor x = at::zeros({size_of(f->layout())}, at::kDouble);
  const auto method = solver(name, settings, f, x);
  for (int i = 0; i < steps; ++i) {
    method->step(f, x);
    EXPECT_TRUE(((x >= f->bounds().lower) & (x <= f->bounds().upper)).all().item<bool>());
  }
  return x;
}

TEST(CoarseModel, IsCoherentAndKeepsTheFineBounds) {
  const ProblemPtr f = obstacle(10, -0.3);
  const at::Tensor x = at::randn({100}, at::kDouble) * 0.2;
  f->bounds().enforce(x);
  const auto [transfer, plain] = f->coarser({}).value_or(Subspace());
  const at::Tensor start = apply(transfer->restriction, x),
                   wanted = nn::apply_transposed(transfer->prolongation, f->gradient(x));
  const Bounds bounds = nn::coarse_bounds(transfer->prolongation, f->bounds(), x, start);
  EXPECT_TRUE(close(optim::coherent(plain, start, wanted, bounds)->gradient(start), wanted, 1e-14));
  EXPECT_TRUE(close(optim::on_range(f, x, transfer->prolongation, start)->gradient(start), wanted, 1e-14));
  for (const at::Tensor& corner : {bounds.lower, bounds.upper}) {
    const at::Tensor moved = x + apply(transfer->prolongation, corner - start);
    EXPECT_GT(length(moved - x), 0.01);
    EXPECT_TRUE(((moved >= f->bounds().lower - 1e-12) & (moved <= f->bounds().upper + 1e-12)).all().item<bool>());
  }
}

TEST(Adagb2, EveryFormFindsWhatProjectedGradientsDo) {
  const ProblemPtr f = obstacle(17, -0.3);
  const at::Tensor truth = at::zeros({289}, at::kDouble);
  for (int i = 0; i < 1500; ++i) f->bounds().enforce(truth.sub_(f->gradient(truth), 0.2));
  ASSERT_GT(truth.eq(-0.3).sum().item<int64_t>(), 10);
  EXPECT_TRUE(close(solved("adagb2", {}, f, 600), truth, 1e-8));
  EXPECT_TRUE(close(solved("ml-adagb2", {}, f, 25), truth, 1e-8));
  EXPECT_TRUE(close(solved("ml-adagb2", {{"start_cycles", "2"}, {"visits", "2"}}, f, 25), truth, 1e-8));
  EXPECT_FALSE(close(solved("ml-adagb2", {{"visits", "0"}, {"pre", "7"}}, f, 5), truth, 1e-3));
  EXPECT_TRUE(close(solved("dd-adagb2", {{"levels", "0"}, {"overlap", "1"}}, f, 25), truth, 1e-8));
  for (const char* variant : {"as", "ras", "wras", "ash", "rash", "wash"})
    EXPECT_TRUE(
        close(solved("dd-adagb2", {{"variant", variant}, {"overlap", "1"}, {"admission", "0.1"}}, f, 80), truth, 1e-6))
        << variant;
}

TEST(Schwarz, DependsNeitherOnTheThreadsNorWithoutOverlapOnTheVariant) {
  const ProblemPtr f = obstacle(17, -0.3);
  const int threads = at::get_num_threads();
  at::set_num_threads(1);
  const at::Tensor serial = solved("dd-adagb2", {{"subdomains", "6"}}, f, 3);
  at::set_num_threads(3);
  for (const char* variant : {"as", "ras", "wash"})
    EXPECT_TRUE(solved("dd-adagb2", {{"subdomains", "6"}, {"variant", variant}}, f, 3).equal(serial));
  at::set_num_threads(threads);
}

TEST(Schwarz, AWindowHasTheWholesGradientAndCurvature) {
  const ProblemPtr f = obstacle(11, -1);
  const at::Tensor x = at::randn({121}, at::kDouble), owners = at::zeros_like(x);
  for (const Subdomain& subdomain : f->subdomains(6, 1)) {
    const ProblemPtr part = f->part(x, subdomain);
    const at::Tensor y = at::randn_like(subdomain.indices, at::kDouble), whole = x.index_copy(0, subdomain.indices, y);
    EXPECT_TRUE(close(part->gradient(y), f->gradient(whole).index_select(0, subdomain.indices), 1e-13));
    EXPECT_NEAR(part->curvature(y, {}, y), dot_product(y, part->gradient(2 * y) - part->gradient(y)), 1e-10);
    owners.index_add_(0, subdomain.indices, subdomain.owned.to(at::kDouble));
  }
  EXPECT_TRUE(owners.eq(1).all().item<bool>());
}

/// Its gradients are noisy, and it has no values to give.
class Noisy final : public Problem {
 public:
  Noisy(ProblemPtr f, at::Tensor noise) : f_(std::move(f)), noise_(std::move(noise)) {}

  [[nodiscard]] const Layout& layout() const override { return f_->layout(); }
  [[nodiscard]] Bounds bounds() const override { return f_->bounds(); }
  [[nodiscard]] Slope slope(const at::Tensor& /*x*/) const override { throw std::logic_error("a value was asked for"); }
  [[nodiscard]] at::Tensor gradient(const at::Tensor& x) const override { return f_->gradient(x) + noise_; }

  [[nodiscard]] std::optional<Subspace> coarser(const Coarsening& how) const override {
    std::optional<Subspace> next = f_->coarser(how);
    if (next)
      next->problem =
          std::make_shared<Noisy>(next->problem, at::randn({size_of(next->problem->layout())}, at::kDouble));
    return next;
  }

 private:
  ProblemPtr f_;
  at::Tensor noise_;
};

TEST(Adagb2, ConvergesOnFadingNoiseWithoutValues) {
  const ProblemPtr f = obstacle(17, -0.3);
  const at::Tensor x = at::zeros({289}, at::kDouble);
  const auto batch = [&](int i) { return std::make_shared<Noisy>(f, at::randn_like(x) * 0.01 * std::pow(0.7, i)); };
  const auto method =
      solver("ml-adagb2", {{"curvature", "true"}, {"first_weight", "1"}, {"admission", "0.3"}}, batch(0), x);
  for (int i = 0; i < 45; ++i) method->step(batch(i), x);
  EXPECT_LT(method->stationarity(f, x), 1e-7);
  EXPECT_GT(method->counters().at("level1.admitted"), 20);
}

TEST(Networks, ACoarserImageGivesTheSameLossAndGaussNewtonRowsGiveTheGradient) {
  const at::Tensor inputs = at::randn({2 * 9 * 8, 1, 5}, at::kDouble), labels = at::randint(3, {5}, at::kLong);
  for (const std::string kind : {"mlp", "conv"}) {
    const auto network = std::make_shared<nn::PointNetwork>(
        nn::Architecture{kind, "silu", kind == "conv" ? 2 : 144, 3, 4, 2, 0, 0, "", {9, 8}});
    const tabular::LabelledSet set;
    const tabular::CrossEntropyProblem f(network, {inputs, labels}, {2, 9, 8}, set);
    const Linearization at = f.linearize(network->first_weights(0));
    EXPECT_TRUE(close(at.transposed.mv(at.residuals), f.gradient(network->first_weights(0)), 1e-12));
    const auto [transfer, coarse] = f.coarser({{"resolution"}}).value_or(Subspace());
    const at::Tensor y = at::randn({size_of(coarse->layout())}, at::kDouble) * 0.2;
    EXPECT_TRUE(transfer ? std::abs(f.value(apply(transfer->prolongation, y)) - coarse->value(y)) < 1e-13
                         : coarse->cost() < f.cost() / 2);
  }
}

}  // namespace
}  // namespace palmette::testing

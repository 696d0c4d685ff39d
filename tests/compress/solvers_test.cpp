#include "palmette/prune/layer.h"
#include "support/support.h"

namespace palmette::testing {
namespace {

struct Solvers : ::testing::Test {
  Solvers() {
    at::manual_seed(3);
    weight = at::randn({24, 160});
    gram = realistic_gram(160, 900);
  }

  [[nodiscard]] PrunedLayer solve(const std::string& method, const std::string& pattern = "",
                                  const Settings& settings = {}) const {
    const bool grouped = pattern.find(':') != std::string::npos;
    return prune_layer(weight, gram,
                       {.method = method,
                        .sparsity = grouped ? std::nullopt : std::optional(0.6),
                        .pattern = pattern,
                        .settings = settings});
  }

  [[nodiscard]] double error(const PrunedLayer& layer) const { return loss(weight, gram, layer.weight); }

  at::Tensor weight;
  at::Tensor gram;
};

/// What every method in the registry promises.
struct EverySolver : Solvers, ::testing::WithParamInterface<std::string> {};

std::vector<std::string> solver_names() {
  std::vector<std::string> names;
  for (const MethodInfo& info : methods()) {
    if (info.family == "prune" || info.family == "refine") names.push_back(info.name);
  }
  return names;
}

INSTANTIATE_TEST_SUITE_P(Registry, EverySolver, ::testing::ValuesIn(solver_names()),
                         [](const auto& test) { return test.param; });

/// Each pattern that a method follows, with the size of a group and the number kept in it.
std::vector<std::tuple<const char*, int, int>> patterns_of(const std::string& name) {
  if (name == "obs") return {{"channels", 160, 64}};
  return {{"row", 160, 64}, {"matrix", 3840, 1536}, {"2:4", 4, 2}, {"1:5", 5, 1}};
}

TEST_P(EverySolver, KeepsExactlyThePatternsCountAndLeavesItsInputs) {
  const at::Tensor original = at::cat({weight, gram});
  for (const auto& [pattern, group, kept] : patterns_of(GetParam())) {
    SCOPED_TRACE(pattern);
    const PrunedLayer layer = solve(GetParam(), pattern);
    EXPECT_TRUE(layer.mask.view({-1, group}).sum(1).eq(kept).all().item<bool>());
    EXPECT_TRUE(layer.mask.equal(layer.weight != 0));
    EXPECT_TRUE(layer.weight.equal(solve(GetParam(), pattern).weight));
  }
  EXPECT_TRUE(original.equal(at::cat({weight, gram})));
}

TEST_P(EverySolver, ChangesNothingAtZeroSparsity) {
  EXPECT_TRUE(prune_layer(weight, gram, {.method = GetParam(), .sparsity = 0}).weight.equal(weight));
}

TEST_P(EverySolver, HandlesAndReportsDeadInputsInASingularGramMatrix) {
  const at::Tensor x = at::randn({5, 160});
  x.slice(1, 0, 3).zero_();
  weight[2].zero_();
  for (const at::Tensor& singular : {x.t().mm(x), at::zeros({160, 160})}) {
    gram = singular;
    const PrunedLayer layer = solve(GetParam(), std::get<0>(patterns_of(GetParam())[0]));
    EXPECT_TRUE(layer.weight.isfinite().all().item<bool>());
    EXPECT_TRUE(layer.mask.sum(1).equal(64 * weight.ne(0).any(1)));  // A row of zeros stays one.
    EXPECT_THAT(layer.notes, ::testing::Contains(::testing::HasSubstr("of 160 inputs are dead")));
  }
}

TEST_P(EverySolver, RefusesBadOptionsByName) {
  EXPECT_THAT([&] { return solve(GetParam(), "2:7"); },
              refused_with(GetParam() == "obs" ? "cannot follow" : "160 inputs, which 7 does not divide"));
  for (const OptionInfo& option : method(GetParam()).options) {
    const std::string key = GetParam() + "." + option.name;
    for (const char* value : {"-1", "soon", "nan"}) {
      EXPECT_THAT([&] { return solve(GetParam(), "", {{key, value}}); }, refused_with(key));
    }
    EXPECT_THAT([&] { return solve(GetParam(), "", {{key + "x", "1"}}); }, refused_with("Did you mean '" + key + "'"));
  }
}

TEST_F(Solvers, DampingIsRaisedAndReportedWhenCholeskyFails) {
  const at::Tensor x = at::randn({5, 160});
  gram = x.t().mm(x);
  for (const std::string name : {"sparsegpt", "refit"}) {
    const PrunedLayer layer = solve(name, "", {{name + ".damping", "0"}});
    EXPECT_THAT(layer.notes, ::testing::Contains(::testing::HasSubstr("singular; damping was raised")));
    EXPECT_LT(error(layer), 0.1 * error(solve("wanda")));
  }
}

TEST_F(Solvers, WandaIgnoresHowInputsAreScaledAndIsMagnitudeForEqualOnes) {
  const at::Tensor mask = solve("wanda").mask;
  const at::Tensor scale = at::pow(2, at::randint(-3, 4, {160})).to(at::kFloat).clamp_min(0.25);
  EXPECT_TRUE(prune_layer(weight / scale, gram * at::outer(scale, scale), {.method = "wanda", .sparsity = 0.6})
                  .mask.equal(mask));
  gram = at::eye(160);
  EXPECT_TRUE(solve("wanda").mask.equal(solve("magnitude", "row").mask));
}

TEST_F(Solvers, SparseGptLeavesKeptWeightsWhenInputsAreUncorrelated) {
  gram = at::diag(gram.diagonal());
  const PrunedLayer layer = solve("sparsegpt");
  EXPECT_TRUE(close(layer.weight, weight * layer.mask, 1e-6));
}

TEST_F(Solvers, RefitZeroesTheGradientOnTheMaskAndAdmmConvergesToIt) {
  const PrunedLayer layer = solve("ria+refit");
  const at::Tensor damped = gram.to(at::kDouble) + 0.01 * gram.diagonal().mean() * at::eye(160);
  const at::Tensor gradient = (layer.weight - weight).to(at::kDouble).mm(damped);
  EXPECT_LT((gradient * layer.mask).norm().item<double>(), 1e-4 * gradient.norm().item<double>());

  const PrunedLayer admm = solve("admm", "", {{"admm.steps", "400"}, {"admm.damping", "0"}});
  const PrunedLayer exact =
      prune_layer(weight, gram, {.method = "refit", .settings = {{"refit.damping", "0"}}}, admm.mask);
  EXPECT_TRUE(close(admm.weight, exact.weight, 1e-3));
}

TEST_F(Solvers, RefinementsLowerEveryRowsLossFromAnyMaskAndKeepTheWeights) {
  const at::Tensor start = at::rand({24, 160}) < 0.4;
  at::Tensor previous = losses(weight, gram, weight * start);
  for (const char* chain : {"sparsefw", "sparsefw+sparseswaps"}) {
    const PrunedLayer layer = prune_layer(weight, gram, {.method = chain}, start);
    EXPECT_TRUE(layer.weight.equal(weight * layer.mask));
    EXPECT_TRUE(layer.mask.sum(1).equal(start.sum(1)));
    const at::Tensor now = losses(weight, gram, layer.weight);
    EXPECT_TRUE((now < previous).all().item<bool>()) << chain;
    previous = now;
  }
}

TEST_F(Solvers, NoSingleSwapImprovesOnSparseSwaps) {
  weight = at::randn({4, 24});
  gram = realistic_gram(24, 100);
  for (const auto& [pattern, group] : {std::pair("row", 24), {"2:4", 4}}) {
    const at::Tensor mask = solve("magnitude+sparseswaps", pattern).mask;
    const at::Tensor reached = losses(weight, gram, weight * mask);
    for (int u = 0; u < 24; ++u) {
      for (int p = u / group * group; p < u; ++p) {
        const at::Tensor other =
            mask.index_copy(1, at::tensor({u, p}, at::kLong), mask.index_select(1, at::tensor({p, u}, at::kLong)));
        EXPECT_TRUE((losses(weight, gram, weight * other) >= reached * (1 - 2e-5)).all().item<bool>());
      }
    }
  }
}

TEST_F(Solvers, SparseFwKeepsItsFrozenSetAndNeverEndsAboveItsStart) {
  for (const char* pattern : {"row", "matrix", "2:4"}) {
    const PrunedLayer start = solve("wanda", pattern);
    EXPECT_TRUE(solve("sparsefw", pattern, {{"sparsefw.alpha", "1"}}).mask.equal(start.mask));
    EXPECT_LE(error(solve("sparsefw", pattern, {{"sparsefw.alpha", "0"}, {"sparsefw.steps", "1"}})), error(start));
    EXPECT_LT(error(solve("sparsefw", pattern)), error(start));
  }
  const at::Tensor frozen =
      (weight.abs() * gram.diagonal().sqrt()).argsort(1, true).slice(1, 0, 57);  // floor(0.9 * 64)
  EXPECT_TRUE(solve("sparsefw").mask.gather(1, frozen).all().item<bool>());
}

TEST_F(Solvers, SparseFwFreezesByItsWarmStartAndSharesOneBudgetAmongTheRows) {
  const at::Tensor mask = solve("magnitude+sparsefw", "matrix", {{"sparsefw.alpha", "0.5"}}).mask;
  const at::Tensor start = solve("magnitude", "matrix").mask;
  const at::Tensor frozen = weight.abs().flatten().argsort(0, true).slice(0, 0, start.sum().item<int64_t>() / 2);
  EXPECT_TRUE(mask.flatten().index_select(0, frozen).all().item<bool>());
  EXPECT_TRUE(mask.sum().equal(start.sum()));
  EXPECT_FALSE(mask.sum(1).equal(start.sum(1)));
}

TEST_F(Solvers, ChainsAreCheckedBeforeAnyWork) {
  EXPECT_THAT([&] { return solve("wanda+alps"); }, refused_with("can only come first"));
  EXPECT_THAT([&] { return solve("sparse-gpt"); }, refused_with("Did you mean 'sparsegpt'"));
  EXPECT_THAT([&] { return solve("owl"); }, refused_with("--allocation owl"));
  EXPECT_THAT([&] { return solve("wanda", "", {{"alps.rho", "1"}}); }, refused_with("would have no effect"));
}

}  // namespace
}  // namespace palmette::testing

#include "compress/blocks/emphasis.h"

#include "compress/blocks/round_block.h"
#include "support/support.h"

namespace palmette::testing {
namespace {

/// The Gram matrices of two heads of 32 outputs. The gradients of the first lie near a few directions.
at::Tensor head_grams(const at::Tensor& directions) {
  const at::Tensor gradients = at::randn({2, 4000, 32});
  gradients[0].mul_(0.1).add_(at::randn({4000, 4}).mm(directions));
  return gradients.mT().bmm(gradients);
}

TEST(HeadFeedback, GainsWhatItForetellsAndOnlyWhereGradientsAreCorrelated) {
  const at::Tensor directions = at::randn({4, 32}), weight = at::randn({64, 256});
  const auto [feedback, share] =
      compress::HeadFeedback::measured(head_grams(directions), head_grams(directions), weight.square().mean(1));
  EXPECT_FALSE(feedback.factors[1].any().item<bool>());
  const compress::RoundingChain chain("");
  const compress::LayerInputs inputs(at::eye(256), at::ones({256}));
  const compress::Grid& grid = compress::grid_named("P4");
  const auto loss = [&, grams = head_grams(directions)](const compress::RoundedMatrix& rounded) {
    const at::Tensor errors = (rounded.weight(grid, 256) - weight).view({2, 32, 256});
    return (grams.bmm(errors) * errors).sum().item<double>();
  };
  EXPECT_LT(share, 0.6);
  EXPECT_NEAR(loss(feedback.round(chain, weight, inputs, grid)) / loss(chain.round(weight, inputs, grid)), share, 0.08);
}

/// One layer, whose windows all begin with the same token.
class SinkBlock final : public compress::CalibratedBlock {
 public:
  SinkBlock(const at::Tensor& weight, at::Tensor windows) : linear_(weight.clone(), {}), windows_(std::move(windows)) {
    layers = {{.name = "v", .linear = &linear_, .input = 0}};
    samples = windows_.size(0);
  }

  void observe(Stream /*stream*/, int64_t window, const std::set<size_t>& /*inputs*/, const Observer& seen) override {
    seen(0, windows_[window]);
  }
  void advance(Stream /*stream*/, const std::function<void()>& /*tick*/) override {}
  at::Tensor output(int64_t /*window*/) override { return {}; }
  at::Tensor target(int64_t /*window*/) override { return {}; }
  void train_in(at::ScalarType /*type*/) override {}

 private:
  nn::Linear linear_;
  at::Tensor windows_;
};

TEST(Emphasis, AFirstTokenWithLargeGradientsIsKeptNearlyExactAtLittleCost) {
  const at::Tensor weight = at::randn({32, 128}), windows = at::randn({8, 256, 128}), sink = at::randn({128});
  windows.select(1, 0).copy_(sink);
  compress::Sensitivity matrix{.influence = at::ones({8, 256}).select_scatter(at::full({8}, 2000.0), 1, 0).flatten()};
  const compress::Emphasis emphasis = compress::Emphasis::of(matrix, 8);
  EXPECT_TRUE(matrix.influence.allclose(at::ones({8 * 256L})));
  const auto errors = [&](const compress::Emphasis& given) {
    SinkBlock block(weight, windows);
    block.layers[0].emphasis = given;
    const compress::Grid& grid = compress::grid_named("P4");
    const compress::RoundingRecipe recipe(compress::RoundingChain(""), {}, std::nullopt);
    return compress::round_block(block, recipe, {&grid, 1}, [](double) {})[0].weight(grid, 128) - weight;
  };
  const at::Tensor plain = errors({}), emphasised = errors(emphasis);
  EXPECT_LT(emphasised.mv(sink).norm().item<double>(), 0.3 * plain.mv(sink).norm().item<double>());
  EXPECT_LT(emphasised.norm().item<double>(), 1.1 * plain.norm().item<double>());
}

}  // namespace
}  // namespace palmette::testing

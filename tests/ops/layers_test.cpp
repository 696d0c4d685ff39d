#include "ops/nn/layers.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "backend/cpu/exponential.h"
#include "ops/dense/linear.h"
#include "ops/nn/attention.h"
#include "ops/nn/cross_entropy.h"
#include "support/support.h"

namespace palmette::testing {
namespace {

using Layers = OnEveryTarget;
INSTANTIATE_TEST_SUITE_P(Targets, Layers, Layers::targets(), Layers::name);

void expect_same_function(const at::Tensor& tuned, const at::Tensor& twin, const std::vector<at::Tensor>& inputs,
                          double tolerance = 1e-5) {
  EXPECT_TRUE(close(tuned, twin, tolerance));
  const at::Tensor upstream = at::randn_like(twin);
  const auto expected = torch::autograd::grad({twin}, inputs, {upstream});
  const auto actual = torch::autograd::grad({tuned}, inputs, {upstream});
  for (size_t i = 0; i < inputs.size(); ++i) EXPECT_TRUE(close(actual[i], expected[i], tolerance)) << "input " << i;
}

TEST_P(Layers, LinearMatchesATenForwardAndBackward) {
  const at::Tensor x = at::randn({37, 29}).requires_grad_();
  const at::Tensor weight = at::randn({53, 29}).requires_grad_();
  const at::Tensor bias = at::randn({53}).requires_grad_();
  expect_same_function(ops::linear(x, weight, bias), at::linear(x, weight, bias), {x, weight, bias});
  expect_same_function(ops::linear(x.detach(), weight, {}), at::linear(x.detach(), weight), {weight});

  const at::Tensor rounded = ops::linear(x, weight, bias, at::kBFloat16);
  EXPECT_EQ(rounded.scalar_type(), at::kFloat);
  EXPECT_FALSE(close(rounded, at::linear(x, weight, bias), 1e-5));
  expect_same_function(rounded, at::linear(x, weight, bias), {x, weight, bias}, 1e-2);
}

TEST_P(Layers, RmsNormAndRotationMatchTheirTwinsForwardAndBackward) {
  for (const int64_t width : {2, 38, 4096}) {
    const at::Tensor x = at::randn({2, 5, 3, width}).requires_grad_();
    const at::Tensor weight = at::randn({width}).requires_grad_();
    expect_same_function(ops::rms_norm(x, weight, 0.1), at::rms_norm(x, {width}, weight, 0.1), {x, weight});
    const at::Tensor cosine = at::randn({5, 1, width});
    const at::Tensor sine = at::randn({5, 1, width});
    expect_same_function(ops::rotate(x, cosine, sine), ops::rotate_reference(x, cosine, sine), {x});
  }
}

TEST_P(Layers, CrossEntropyMatchesATenOverSeveralChunksAndIgnoredTargets) {
  for (const auto& [rows, classes] : {std::pair{2, 3}, {37, 65}, {530, 8201}}) {
    for (const at::ScalarType type : {at::kFloat, at::kDouble}) {
      const at::Tensor x = at::randn({rows, 9}, type).requires_grad_();
      const at::Tensor head = at::randn({classes, 9}, type).requires_grad_();
      const at::Tensor targets = at::randint(classes, {rows}, at::kLong);
      targets[1] = ops::kNoTarget;
      const auto twin = [&] { return ops::cross_entropy_reference(x, head, targets); };
      expect_same_function(ops::cross_entropy(x, head, targets, type), twin(), {x, head});
      if (type == at::kFloat)
        expect_same_function(ops::cross_entropy(x, head, targets, at::kBFloat16), twin(), {x, head}, 5e-2);
    }
  }
}

TEST_P(Layers, AttentionBothWaysAndInPackedSegmentsMatchesATen) {
  const auto random = [](int64_t positions, int64_t heads) {
    return at::randn({1, positions, heads, 8}).requires_grad_();
  };
  const at::Tensor q = random(90, 4), k = random(90, 2), v = random(90, 2);
  const auto heads_first = [](const at::Tensor& x) { return x.transpose(1, 2); };
  const auto masked = [&](const at::Tensor& seen) {
    return heads_first(
        at::scaled_dot_product_attention(heads_first(q), heads_first(k), heads_first(v), seen, 0, false, 0.3, true));
  };
  const at::Tensor all = at::ones({90, 90}, at::kBool), seen = at::zeros_like(all);
  for (const auto attend : {ops::attention, ops::attention_reference})
    expect_same_function(attend(q, k, v, 0.3, ops::kBothWays, 0), masked(all), {q, k, v});
  const std::vector<ops::Segment> segments = {{1, 0, 1}, {60, 1, 60}, {28, 61, 28, 1, 60}, {1, 89, 1, 1, 60}};
  for (const ops::Segment& s : segments) {
    seen.narrow(0, s.first_key, s.keys).narrow(1, s.first_key, s.keys).fill_(true).tril_();
    seen.narrow(0, s.first_key, s.keys).narrow(1, s.first_shared, s.shared).fill_(true);
  }
  for (const auto attend : {ops::packed_attention, ops::packed_attention_reference})
    expect_same_function(attend(q, k, v, segments, 0.3, 100, 0), masked(seen.clone()), {q, k, v});

  const c10::NoGradGuard decoding;
  const std::vector<ops::Segment> next = {{1, 70, 5, 3, 40}, {1, 80, 1, 3, 40}};
  for (const int64_t window : {3, 20, 100}) {
    EXPECT_TRUE(close(ops::packed_attention(q.narrow(1, 0, 2), k, v, next, 0.3, window),
                      ops::packed_attention_reference(q.narrow(1, 0, 2), k, v, next, 0.3, window), 1e-5));
  }
}

TEST_P(Layers, TokenLossesMatchATenUnderAnyWeights) {
  const at::Tensor x = at::randn({600, 8}).requires_grad_(), head = at::randn({9000, 8}).requires_grad_();
  const at::Tensor targets = at::randint(9000, {600}, at::kLong);
  expect_same_function(ops::token_losses(x, head, targets),
                       at::cross_entropy_loss(at::linear(x, head), targets, {}, at::Reduction::None), {x, head});
}

TEST_P(Layers, ActivationsMatchATenForwardAndBackward) {
  for (const auto activation : {ops::Activation::kGeluTanh, ops::Activation::kSilu, ops::Activation::kReluSquared}) {
    for (const int64_t size : {3, 16, 40001}) {
      const at::Tensor x = (3 * at::randn({size})).requires_grad_();
      const at::Tensor up = at::randn({size}).requires_grad_();
      expect_same_function(ops::activate(x, activation), ops::activate_reference(x, activation), {x});
      expect_same_function(ops::activate(x, activation, up), ops::activate_reference(x, activation, up), {x, up});
    }
    const at::Tensor extreme = at::tensor({-1e6F, -200.0F, 0.0F, 200.0F});
    EXPECT_TRUE(close(ops::activate(extreme.clone(), activation), ops::activate_reference(extreme, activation), 1e-6));
  }
}

TEST_P(Layers, AttentionMatchesATenWithGroupsWindowsAndEarlierKeys) {
  for (const int64_t width : {6, 64}) {
    for (const auto& [queries, keys] : {std::pair(1, 1), {1, 77}, {5, 31}, {25, 25}, {290, 290}}) {
      for (const int64_t window : {1, 9, 1000}) {
        SCOPED_TRACE(fmt::format("width {}, {} of {}, window {}", width, queries, keys, window));
        const at::Tensor q = 2 * at::randn({2, queries, 4, width});
        const at::Tensor k = at::randn({2, 2, keys, width}).transpose(1, 2);
        const at::Tensor v = at::randn({2, keys, 2, width});
        EXPECT_TRUE(close(ops::attention(q, k, v, 0.3, window), ops::attention_reference(q, k, v, 0.3, window), 2e-5));
      }
    }
  }
}

TEST_P(Layers, AttentionsGradientsMatchATen) {
  for (const int64_t key_heads : {2, 4}) {
    for (const auto& [queries, keys] : {std::pair(1, 77), {5, 31}, {49, 49}, {530, 530}}) {
      for (const int64_t window : {9, 1000}) {
        SCOPED_TRACE(fmt::format("{} key heads, {} of {}, window {}", key_heads, queries, keys, window));
        const at::Tensor q = at::randn({2, queries, 4, 22}).requires_grad_();
        const at::Tensor k = at::randn({2, key_heads, keys, 22}).transpose(1, 2).requires_grad_();
        const at::Tensor v = at::randn({2, keys, key_heads, 22}).requires_grad_();
        expect_same_function(ops::attention(q, k, v, 0.3, window), ops::attention_reference(q, k, v, 0.3, window),
                             {q, k, v});
      }
    }
  }
}

TEST(Layers, DropoutKeepsItsShareInEveryRowAndColumn) {
  const at::Tensor x = at::ones({400, 400}), kept = ops::dropout(x, 0.25);
  EXPECT_TRUE((kept.eq(0) | kept.sub(4.0 / 3).abs().lt(1e-6)).all().item<bool>());
  EXPECT_NEAR(kept.mean().item<double>(), 1, 0.01);
  for (const int64_t axis : {0, 1}) EXPECT_LT(kept.mean(axis).sub(1).abs().max().item<double>(), 0.15);
  EXPECT_NEAR((kept * ops::dropout(x, 0.25, at::ones({}))).mean().item<double>(), 1,
              0.02);  // Another salt is independent.
}

TEST(AttentionTwin, HasTheSecondDerivativeOfFiniteDifferences) {
  const at::Tensor q = at::randn({1, 7, 2, 4}, at::kDouble).requires_grad_();
  const at::Tensor direction = at::randn_like(q);
  const auto gradient = [](const at::Tensor& x) {
    return torch::autograd::grad({ops::attention_reference(x, x, x, 0.3, 5).square().sum()}, {x}, {}, {}, true)[0];
  };
  const at::Tensor difference = (gradient(q + 1e-5 * direction) - gradient(q - 1e-5 * direction)) / 2e-5;
  EXPECT_TRUE(close(torch::autograd::grad({gradient(q)}, {q}, {direction})[0], difference, 1e-6));
}

TEST_P(Layers, TheExponentialIsAccurateToAFewRoundings) {
  const at::Tensor x = at::linspace(-39.9, 0, 100001);
  const at::Tensor values = x.clone();
  kernels::exponentiate(values.data_ptr<float>(), values.numel());
  EXPECT_TRUE(close(values / x.to(at::kDouble).exp(), at::ones_like(x), 3e-7));
}

TEST_P(Layers, LogSumExpMatchesATenFarFromZero) {
  for (const int64_t width : {1, 8, 1031}) {
    const at::Tensor x = 30 * at::randn({5, width}) - 300;
    EXPECT_TRUE(close(ops::log_sum_exp(x.clone()), at::logsumexp(x, 1), 1e-6));
  }
}

}  // namespace
}  // namespace palmette::testing

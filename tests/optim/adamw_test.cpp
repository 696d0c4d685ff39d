#include "optim/adamw.h"

#include "support.h"

namespace palmette::testing {
namespace {

using AdamW = OnEveryTarget;
INSTANTIATE_TEST_SUITE_P(Targets, AdamW, AdamW::targets(), AdamW::name);

TEST_P(AdamW, FollowsPyTorchsTrajectoryOnTheKernelAndOnItsTwin) {
  for (const at::ScalarType type : {at::kFloat, at::kDouble}) {
    const at::Tensor expected = at::randn({37, 5}, type);
    const at::Tensor weight = expected.clone();
    const at::Tensor first = at::zeros_like(expected);
    const at::Tensor second = at::zeros_like(expected);
    optim::AdamW optimizer({{.name = "w", .value = weight, .rate_scale = 2}}, {.weight_decay = 0.1});
    for (int step = 1; step <= 20; ++step) {
      const at::Tensor gradient = at::randn_like(expected);
      optimizer.step({gradient}, 0.01);
      at::_fused_adamw_({expected}, {gradient}, {first}, {second}, {}, {at::full({}, step, at::kFloat)}, 0.02, 0.9,
                        0.999, 0.1, 1e-8, false, false);
    }
    EXPECT_TRUE(close(weight, expected, 1e-5));
  }
}

TEST_P(AdamW, MaskedEntriesStayZeroEvenUnderNaNGradients) {
  const at::Tensor mask = at::rand({1031}) < 0.5;
  const at::Tensor weight = at::randn({1031}) * mask;
  const at::Tensor before = weight.clone();
  optim::AdamW({{.name = "w", .value = weight, .mask = mask}}, {})
      .step({at::randn({1031}).masked_fill(~mask, NAN)}, 0.1);
  EXPECT_TRUE((weight != before).equal(mask));
}

TEST_P(AdamW, ResumesExactlyFromItsNamedState) {
  const at::Tensor weight = at::randn({20});
  const at::Tensor gradient = at::randn({20});
  optim::AdamW original({{.name = "w", .value = weight}}, {});
  original.step({at::randn({20})}, 0.1);
  const at::Tensor copy = weight.clone();
  optim::AdamW resumed({{.name = "w", .value = copy}}, {});
  for (const auto& [name, tensor] : resumed.state()) tensor.copy_(original.state().at(name));
  original.step({gradient}, 0.1);
  resumed.step({gradient}, 0.1);
  EXPECT_TRUE(weight.equal(copy));
}

}  // namespace
}  // namespace palmette::testing

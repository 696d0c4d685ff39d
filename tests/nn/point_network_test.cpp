#include "nn/point_network.h"

#include "nn/transfer.h"
#include "support/support.h"

namespace palmette::testing {
namespace {

using nn::apply;

at::Tensor outputs_of(const nn::PointNetwork& network, const at::Tensor& weights, const at::Tensor& inputs) {
  return network.run(weights, ops::Jet::of_values(), inputs, false)->outputs;
}

TEST(Networks, SplittingNeuronsKeepsTheFunctionAndSplittingBlocksNearlyDoes) {
  for (const std::string kind : {"mlp", "resnet", "kan", "conv"}) {
    const nn::PointNetwork fine({kind, "tanh", kind == "conv" ? 2 : 50, 3, 7, 3, 3, 3, "", {5, 5}});
    const at::Tensor inputs = at::randn({50, 1, 6}, at::kDouble);
    const auto [coarse, transfer] = fine.coarser({{"width"}}, {});
    const at::Tensor y = coarse->first_weights(1), x = apply(transfer->prolongation, y);
    EXPECT_TRUE(close(outputs_of(fine, x, inputs), outputs_of(*coarse, y, inputs), 1e-13)) << kind;
    EXPECT_TRUE(close(apply(transfer->restriction, x), y, 1e-14));
  }
  // The same smooth flow at twice the depth each time: Euler's error halves.
  const at::Tensor inputs = at::randn({2, 1, 20}, at::kDouble);
  std::vector<nn::PointNetwork::Coarse> chain = {
      {std::make_shared<nn::PointNetwork>(nn::Architecture{"resnet", "tanh", 2, 1, 6, 65})}};
  while (chain.back().network->architecture().layers > 2)
    chain.push_back(chain.back().network->coarser({{"depth"}}, {}));
  at::Tensor weights = chain.back().network->first_weights(2);
  std::vector<double> changes;
  for (size_t i = chain.size() - 1; i > 0; --i) {
    const at::Tensor before = outputs_of(*chain[i].network, weights, inputs);
    weights = apply(chain[i].transfer->prolongation, weights);
    changes.push_back((outputs_of(*chain[i - 1].network, weights, inputs) - before).norm().item<double>());
  }
  EXPECT_NEAR(changes[5] / changes[4], 0.5, 0.08);
}

}  // namespace
}  // namespace palmette::testing

#include "domains/language/recompute/recomputation.h"

#include <c10/core/Allocator.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include "core/random.h"
#include "domains/language/model/fresh.h"
#include "domains/language/plan/workload.h"
#include "domains/language/recompute/retention.h"
#include "ops/nn/split_backward.h"
#include "support/support.h"

namespace palmette::testing {
namespace {

using namespace language;
using distributed::RecomputePlan;
using distributed::Tensors;

/// A result is in memory at a step if that step makes it, or if it is read from then on before it is made again.
double replayed_peak(const Graph& graph, const Sequence& sequence) {
  const auto needed = [&](int node, size_t from) {
    for (size_t i = from; i < sequence.size() && sequence[i] != node; ++i) {
      if (std::ranges::count(graph.nodes[sequence[i]].inputs, node) > 0) return true;
    }
    return false;
  };
  double peak = 0, at_pause = 0;
  for (size_t step = 0; step < sequence.size(); ++step) {
    double use = 0;
    for (int node = 0; node < std::ssize(graph.nodes); ++node) use += needed(node, step) ? graph.nodes[node].bytes : 0;
    if (std::cmp_equal(step, graph.pause)) at_pause = use;
    peak = std::max(peak, use + graph.nodes[sequence[step]].bytes + graph.nodes[sequence[step]].scratch);
  }
  return peak + graph.others * at_pause;
}

double seconds_of(const Graph& graph, const Sequence& sequence) {
  double sum = 0;
  for (const int node : sequence) sum += graph.nodes[node].seconds;
  return sum;
}

/// Tries each round, or none, for each node's second computation.
double brute_force(const Graph& graph, double budget, std::vector<int> rounds = {}) {
  const int count = static_cast<int>(graph.nodes.size()), next = static_cast<int>(rounds.size());
  if (next < count) {
    rounds.push_back(0);
    double best = brute_force(graph, budget, rounds);
    for (rounds[next] = std::max(next + 1, graph.pause); rounds[next] < count && graph.nodes[next].repeatable;
         ++rounds[next])
      best = std::min(best, brute_force(graph, budget, rounds));
    return best;
  }
  Sequence sequence;
  for (int round = 0; round < count; ++round) {
    for (int node = 0; node <= round; ++node) {
      if (node == round || rounds[node] == round) sequence.push_back(node);
    }
  }
  return replayed_peak(graph, sequence) <= budget ? seconds_of(graph, sequence) : HUGE_VAL;
}

Graph random_graph(Random& random) {
  Graph graph{.pause = static_cast<int>(random.below(4)), .others = static_cast<int>(random.below(2))};
  const auto draw = [&](int most) { return static_cast<double>(1 + random.below(most)); };
  for (int node = 0; node < 7; ++node) {
    graph.nodes.push_back({draw(9), draw(9), draw(2) - 1, {}, random.below(6) > 0});
    for (int input = 0; input < node; ++input) {
      if (input == 6 - node || random.below(input == node - 1 ? 2 : 8) == 0) graph.nodes[node].inputs.push_back(input);
    }
  }
  return graph;
}

TEST(Retention, MatchesBruteForce) {
  Random random(3);
  int repeats = 0, refusals = 0;
  for (int trial = 0; trial < 60; ++trial) {
    const Graph graph = random_graph(random);
    const double budget = replayed_peak(graph, {0, 1, 2, 3, 4, 5, 6}) + 0.5 - trial % 5,
                 best = brute_force(graph, budget);
    const Sequence found = fastest_sequence(graph, budget).value_or(Sequence());
    ASSERT_EQ(found.empty() ? HUGE_VAL : seconds_of(graph, found), best) << trial;
    refusals += found.empty() ? 1 : 0;
    repeats += found.size() > 7 ? 1 : 0;
    EXPECT_LE(replayed_peak(graph, found), budget);
    EXPECT_EQ(replayed_peak(graph, found), peak_of(graph, found));
  }
  EXPECT_GE(repeats, 10);
  EXPECT_GE(refusals, 5);
}

/// Follows the bytes of the tensors that this thread holds.
class Meter final : public c10::MemoryReportingInfoBase {
 public:
  void reportMemoryUsage(void* /*address*/, int64_t bytes, size_t /*total*/, size_t /*reserved*/,
                         c10::Device /*device*/) override {
    peak = std::max(peak, now += static_cast<double>(bytes));
  }
  [[nodiscard]] bool memoryProfilingEnabled() const override { return true; }

  double now = 0, peak = 0;
};

struct Decoder final : distributed::Layers {
  explicit Decoder(const Settings& settings)
      : shape("model", language::shape_options(), settings,
              {{"model.init", "normal"}, {"model.layers", "4"}, {"model.width", "64"}}),
        workload(language::parse_config(language::fresh_config(shape, 50, 0)), false, 128, "adamw", Options("adamw")),
        network(language::fresh_blueprint(shape, workload.config, 0), {}),
        batch(network.batch_of(at::arange(512).view({4, -1}) % 50, at::arange(512).view({4, -1}) % 47)) {}

  Tensors run(int layer, int /*micro*/, const Tensors& inputs, bool /*again*/) override {
    return {network.run_layer(layer, inputs.empty() ? at::Tensor() : inputs[0], batch)};
  }

  /// And the most bytes that it took besides them.
  std::pair<at::Tensor, double> gradients(const RecomputePlan& recompute_plan) {
    for (const Parameter& p : network.parameters()) p.value.mutable_grad() = at::zeros_like(p.value);
    const auto meter = std::make_shared<Meter>();
    {
      const c10::DebugInfoGuard metering(c10::DebugInfoKind::PROFILER_STATE, meter);
      distributed::StagePass pass(*this, recompute_plan, 0, at::kCPU);
      pass.forward({});
      pass.backward({}, false, false);
    }
    Tensors all;
    for (const Parameter& p : network.parameters()) all.push_back(p.value.grad());
    return {distributed::joined(all), meter->peak};
  }

  Options shape;
  Workload workload;
  language::Network network;
  language::Network::Batch batch;
};

TEST(Recomputation, KeepsTheGradientsAndItsBudget) {
  for (const Settings& settings : {Settings(), Settings{{"model.qk_norm", "false"}, {"model.key_heads", "1"}}}) {
    Decoder decoder(settings);
    Chain chain;
    for (int layer = 0; layer < 10; ++layer) {
      const Workload::Activations size = decoder.workload.activations(decoder.workload.kind_of(layer), 1, 4);
      chain.layers.push_back({1.0 + layer % 2, size.output, size.kept, size.scratch, layer > 0 && layer < 9});
    }
    const RecomputePlan plain = distributed::recompute_plan_of(0, std::vector<bool>(10));
    const auto [expected, whole] = decoder.gradients(plain);
    EXPECT_NEAR(chain.peak_of(plain), whole, 0.1 * whole);
    size_t moves = plain.moves.size();
    for (const double share : {0.8, 0.6, 0.42}) {
      const RecomputePlan recompute_plan = fastest_recompute_plan(chain, share * whole).value_or(plain);
      const auto [found, peak] = decoder.gradients(recompute_plan);
      EXPECT_TRUE(found.equal(expected));
      EXPECT_LE(peak, share * whole);
      EXPECT_GT(recompute_plan.moves.size(), std::exchange(moves, recompute_plan.moves.size()));
    }
    EXPECT_FALSE(fastest_recompute_plan(chain, 0.05 * whole));
  }
}

TEST(Recomputation, DropsOutputsTooWhenThatIsTheOnlyWay) {
  Chain chain{.layers = std::vector(10, Chain::Layer{1, 1, 2, 0}), .in_flight = 4};
  chain.layers[0].repeatable = chain.layers[9].repeatable = false;
  const double budget = 0.8 * chain.peak_of(distributed::recompute_plan_of(0, chain.repeatables()));
  const RecomputePlan plain = distributed::recompute_plan_of(0, std::vector<bool>(10)),
                      recompute_plan = fastest_recompute_plan(chain, budget).value_or(plain);
  EXPECT_LE(chain.peak_of(recompute_plan), budget);
  Decoder decoder({});
  EXPECT_TRUE(decoder.gradients(recompute_plan).first.equal(decoder.gradients(plain).first));
}

TEST(Recomputation, FitsADeepChainThatRecomputingEveryLayerDoesNot) {
  const Chain chain{.layers = std::vector(64, Chain::Layer{1, 1, 10, 3}), .in_flight = 4};
  const double budget = 0.85 * chain.peak_of(distributed::recompute_plan_of(0, chain.repeatables()));
  const RecomputePlan plain = distributed::recompute_plan_of(0, std::vector<bool>(64)),
                      found = fastest_recompute_plan(chain, budget).value_or(plain);
  EXPECT_LE(chain.peak_of(found), budget);
  EXPECT_LE(found.moves.size(), 3 * 64 + 16);  // Each layer once more, and some 12 outputs that had to be dropped.
}

TEST(SplitBackward, LeavesOnlyTheMatricesForLater) {
  at::manual_seed(0);
  const Tensors leaves = {at::randn({5, 4}).requires_grad_(), at::randn({4, 4}).requires_grad_(),
                          at::randn({4}).requires_grad_()};
  const auto output = [&] {
    return at::linear(at::linear(leaves[0], leaves[1], leaves[2]).tanh(), 2 * leaves[1]) + leaves[0];
  };
  const at::Tensor seed = at::randn({5, 4});
  output().backward(seed);
  Tensors expected;
  for (const at::Tensor& leaf : leaves) expected.push_back(std::exchange(leaf.mutable_grad(), {}));
  const auto finish = ops::backward_to_inputs({output()}, {seed}, {leaves[0]});
  EXPECT_TRUE(leaves[0].grad().allclose(expected[0]));
  EXPECT_FALSE(leaves[1].grad().defined());
  finish();
  for (size_t i = 0; i < leaves.size(); ++i) EXPECT_TRUE(leaves[i].grad().allclose(expected[i], 1e-5, 1e-6));
}

}  // namespace
}  // namespace palmette::testing

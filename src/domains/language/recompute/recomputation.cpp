// Node 0 is the input. Layer k of n is node 2 k + 1, what it keeps for its backward pass; 2 k + 2, its output; and
// 3 n - k, that pass.
#include "domains/language/recompute/recomputation.h"

#include <numeric>

#include "domains/language/recompute/retention.h"

namespace palmette::language {
namespace {

using distributed::Move;
using distributed::RecomputePlan;
using Kind = Move::Kind;

Graph graph_of(const Chain& chain) {
  const int count = static_cast<int>(chain.layers.size());
  Graph graph{{{.bytes = chain.first > 0 ? chain.layers[0].output : 0, .repeatable = false}},
              2 * count + 1,
              chain.in_flight - 1};
  graph.nodes.reserve(3 * chain.layers.size() + 1);
  for (int k = 0; k < count; ++k) {
    const Chain::Layer& layer = chain.layers[k];
    graph.nodes.push_back({layer.seconds, layer.kept, 0, {2 * k}, layer.repeatable});
    graph.nodes.push_back({layer.seconds, layer.output, layer.scratch, {2 * k}, layer.repeatable});
  }
  double left = 0;
  for (int k = count - 1; k >= 0; --k) {
    const Chain::Layer& layer = chain.layers[k];
    // What has been left so far is handed on with the gradient, and so must not count twice.
    const double scratch = layer.scratch - layer.left - left;
    left += layer.left;
    graph.nodes.push_back(
        {0, layer.output + left, scratch, {2 * k + 1, static_cast<int>(graph.nodes.size()) - 1}, false});
  }
  return graph;
}

Sequence sequence_of(const Chain& chain, const RecomputePlan& recompute_plan) {
  Sequence sequence(2 * chain.layers.size() + 1);
  std::iota(sequence.begin(), sequence.end(), 0);
  for (auto moves = std::span(recompute_plan.moves).subspan(recompute_plan.turn); !moves.empty();) {
    const Move& move = moves.front();
    moves = moves.subspan(1);
    const int k = move.layer - chain.first;
    sequence.push_back(move.kind == Kind::kBack ? 3 * static_cast<int>(chain.layers.size()) - k
                                                : 2 * k + (move.kind == Kind::kRecord ? 1 : 2));
    // A recorded pass gives its output again too, if the next layer is still to be repeated.
    const auto reads_output = [&](const Move& later) {
      return later.kind != Kind::kBack && later.layer == move.layer + 1;
    };
    if (move.kind == Kind::kRecord && std::ranges::any_of(moves, reads_output)) sequence.push_back(2 * k + 2);
  }
  return sequence;
}

RecomputePlan plan_from(const Chain& chain, const Sequence& sequence) {
  const int count = static_cast<int>(chain.layers.size());
  RecomputePlan recompute_plan = distributed::recompute_plan_of(chain.first, std::vector<bool>(count));
  recompute_plan.moves.resize(recompute_plan.turn);
  for (const int node : std::span(sequence).subspan(2 * count + 1)) {
    const int k = node > 2 * count ? 3 * count - node : (node - 1) / 2;
    const Move move{node > 2 * count ? Kind::kBack : (node % 2 == 1 ? Kind::kRecord : Kind::kRun), chain.first + k};
    if (move.kind == Kind::kRecord) recompute_plan.moves[k].kind = Kind::kRun;
    const bool has_output = recompute_plan.moves.size() > recompute_plan.turn &&
                            recompute_plan.moves.back() == Move{Kind::kRecord, move.layer};
    if (move.kind != Kind::kRun || !has_output) recompute_plan.moves.push_back(move);
  }
  return recompute_plan;
}

}  // namespace

double Chain::peak_of(const RecomputePlan& recompute_plan) const {
  return language::peak_of(graph_of(*this), sequence_of(*this, recompute_plan));
}

std::vector<bool> Chain::repeatables() const {
  std::vector<bool> all;
  all.reserve(layers.size());
  for (const Layer& layer : layers) all.push_back(layer.repeatable);
  return all;
}

std::vector<bool> greedy_recomputation(const Chain& chain, double budget) {
  std::vector<size_t> order;
  for (size_t k = 0; k < chain.layers.size(); ++k) {
    if (chain.layers[k].repeatable) order.push_back(k);
  }
  std::ranges::stable_sort(order, std::greater(), [&](size_t k) {
    return (chain.layers[k].kept - chain.layers[k].output) / chain.layers[k].seconds;
  });
  const auto marking = [&](size_t count) {
    std::vector<bool> marks(chain.layers.size());
    for (const size_t k : std::span(order).first(count)) marks[k] = true;
    return marks;
  };
  const Graph graph = graph_of(chain);
  const auto fits = [&](size_t count) {
    return peak_of(graph, sequence_of(chain, distributed::recompute_plan_of(chain.first, marking(count)))) <= budget;
  };
  size_t low = 0, high = fits(0) ? 0 : order.size();
  while (low < high) {
    const size_t middle = (low + high) / 2;
    fits(middle) ? high = middle : low = middle + 1;
  }
  return marking(high);
}

std::optional<RecomputePlan> fastest_recompute_plan(const Chain& chain, double budget) {
  RecomputePlan greedy = distributed::recompute_plan_of(chain.first, greedy_recomputation(chain, budget));
  if (chain.peak_of(greedy) <= budget && greedy.moves.size() == 2 * greedy.turn) return greedy;
  const std::optional<Sequence> found = fastest_sequence(graph_of(chain), budget, sequence_of(chain, greedy));
  return found ? std::optional(plan_from(chain, *found)) : std::nullopt;
}

}  // namespace palmette::language

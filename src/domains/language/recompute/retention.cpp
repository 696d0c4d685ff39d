// Round t repeats some nodes and ends with the first computation of node t. A node's first interval opens in its own
// round, and an interval closes at the last use before the next one opens. That leaves one integer for each node: the
// round in which its second interval opens, if any. Simulated annealing searches those. A peak beyond the budget has a
// price, which rises while the search is beyond it and falls while it is within.
#include "domains/language/recompute/retention.h"

#include <algorithm>
#include <cmath>

#include "core/random.h"

namespace palmette::language {
namespace {

using Rounds = std::vector<int>;

constexpr int kNever = 0;  // Round 0 can repeat nothing.

Sequence sequence_of(const Rounds& repeats) {
  std::vector<int> places(repeats.size() + 1);  // Where each round begins.
  for (const int round : repeats) places[round + 1] += round != kNever ? 1 : 0;
  for (size_t round = 0; round < repeats.size(); ++round) places[round + 1] += places[round] + 1;
  Sequence sequence(places.back());
  for (int node = 0; node < std::ssize(repeats); ++node) {
    if (repeats[node] != kNever) sequence[places[repeats[node]]++] = node;
    sequence[places[node]] = node;
  }
  return sequence;
}

class Annealing {
 public:
  Annealing(const Graph& graph, double budget) : graph_(graph), budget_(budget), users_(graph.nodes.size()) {
    double seconds = 0, bytes = 1e-30;
    for (int node = 0; const Graph::Node& own : graph.nodes) {
      for (const int input : own.inputs) users_[input].push_back(node);
      if (own.repeatable && std::max(node + 1, graph.pause) < std::ssize(graph.nodes)) {
        free_.push_back(node);
        seconds += own.seconds;
        bytes += own.bytes;
      }
      ++node;
    }
    mean_seconds_ = seconds > 0 ? seconds / static_cast<double>(free_.size()) : 1;
    usual_price_ = mean_seconds_ * static_cast<double>(free_.size()) / bytes / (1 + graph.others);
  }

  /// Returns the fastest choice that fits, among `start` and those that it has come by.
  std::optional<Rounds> run(const Rounds& start) {
    constexpr double kHot = 0.5, kCold = 0.005, kPriceStep = 1.002;
    constexpr int kCoolings = 4;
    const int64_t moves = free_.empty() ? 0 : std::clamp<int64_t>(500 * std::ssize(free_), 2000, 40000);
    Choice now = judged(start);
    std::optional<Choice> best = now.excess == 0 ? std::optional(now) : std::nullopt;
    double price = usual_price_;
    for (int64_t move = 0; move < kCoolings * moves; ++move) {
      const double cooled = static_cast<double>(move % moves) / static_cast<double>(moves);
      const double temperature = mean_seconds_ * kHot * std::pow(kCold / kHot, cooled);
      Choice next = judged(neighbour(now.repeats));
      if (next.excess == 0 && (!best || next.seconds < best->seconds)) best = next;
      const double rise = next.seconds - now.seconds + price * (next.excess - now.excess);
      if (rise <= -temperature * std::log(1 - random_.uniform())) now = std::move(next);
      price =
          std::clamp(now.excess > 0 ? price * kPriceStep : price / kPriceStep, usual_price_ / 1e3, usual_price_ * 1e3);
    }
    return best ? std::optional(best->repeats) : std::nullopt;
  }

 private:
  struct Choice {
    Rounds repeats;
    double seconds = 0, excess = 0;
  };

  [[nodiscard]] Choice judged(Rounds repeats) const {
    Choice choice{std::move(repeats)};
    for (const int node : free_) {  // Even what takes no time is not repeated for nothing.
      if (choice.repeats[node] != kNever) choice.seconds += graph_.nodes[node].seconds + 1e-4 * mean_seconds_;
    }
    choice.excess = std::max(0.0, peak_of(graph_, sequence_of(choice.repeats)) - budget_);
    return choice;
  }

  int any_of(const std::vector<int>& all) { return all[random_.below(std::ssize(all))]; }

  /// Mostly a round in which the node is used, since an earlier one holds it for longer.
  int some_round(const Rounds& repeats, int node) {
    const int first = std::max(node + 1, graph_.pause);
    if (users_[node].empty()) return kNever;
    if (random_.below(8) == 0) return first + static_cast<int>(random_.below(std::ssize(repeats) - first));
    const int user = any_of(users_[node]), round = repeats[user] != kNever ? repeats[user] : user;
    return round >= first ? round : kNever;
  }

  /// Changes one node, or a few. A change may draw along an input, which the node needs when it is repeated.
  Rounds neighbour(Rounds repeats) {
    for (int node = any_of(free_);;) {
      repeats[node] = repeats[node] != kNever && random_.below(3) > 0 ? kNever : some_round(repeats, node);
      if (random_.below(2) == 0) return repeats;
      const std::vector<int>& inputs = graph_.nodes[node].inputs;
      node = !inputs.empty() && random_.below(2) == 0 ? any_of(inputs) : -1;
      if (!std::ranges::binary_search(free_, node)) node = any_of(free_);
    }
  }

  const Graph& graph_;
  double budget_;
  std::vector<std::vector<int>> users_;
  std::vector<int> free_;  // The nodes that can be repeated.
  double mean_seconds_, usual_price_;
  Random random_{0};
};

}  // namespace

double peak_of(const Graph& graph, const Sequence& sequence) {
  std::vector<size_t> last(sequence.size()), latest(graph.nodes.size());  // The last computation that reads each.
  for (size_t i = 0; i < sequence.size(); ++i) {
    for (const int input : graph.nodes[sequence[i]].inputs) last[latest[input]] = i;
    latest[sequence[i]] = last[i] = i;
  }
  std::vector<double> freed(sequence.size());
  double use = 0, peak = 0, at_pause = 0;
  for (size_t i = 0; i < sequence.size(); ++i) {
    const Graph::Node& node = graph.nodes[sequence[i]];
    if (std::cmp_equal(i, graph.pause)) at_pause = use;
    freed[last[i]] += node.bytes;
    use += node.bytes;
    peak = std::max(peak, use + node.scratch);
    use -= freed[i];
  }
  return peak + graph.others * at_pause;
}

std::optional<Sequence> fastest_sequence(const Graph& graph, double budget, const Sequence& start) {
  Rounds repeats(graph.nodes.size(), kNever);
  for (int round = 0; const int node : start) node == round ? ++round : repeats[node] = round;
  const std::optional<Rounds> found = Annealing(graph, budget).run(repeats);
  return found ? std::optional(sequence_of(*found)) : std::nullopt;
}

}  // namespace palmette::language

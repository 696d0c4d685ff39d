// The problem of Moccasin (Bartan et al. 2023, arXiv:2304.14463): compute a graph's nodes in the least time within a
// memory budget, where each result is retained for at most two intervals, and each interval opens with a computation.
#pragma once

#include <optional>
#include <vector>

namespace palmette::language {

struct Graph {
  struct Node {
    double seconds = 0;
    double bytes = 0;         ///< Of its result.
    double scratch = 0;       ///< What it takes besides while it is computed, less what it reuses of its inputs.
    std::vector<int> inputs;  ///< Earlier nodes.
    bool repeatable = true;
  };

  std::vector<Node> nodes;  ///< In the order of their first computations.
  /// The node before whose turn nothing is repeated. What is held then is also held by `others` other micro-batches.
  int pause = 0;
  int others = 0;
};

/// Computations in order. Between two first ones, the repeated nodes rise.
using Sequence = std::vector<int>;

/// Returns a sequence's peak memory, if each result is freed after its last use before it is computed again.
double peak_of(const Graph& graph, const Sequence& sequence);

/// Returns the fastest sequence within the budget that a search from `start` finds. The same input gives the same one.
std::optional<Sequence> fastest_sequence(const Graph& graph, double budget, const Sequence& start = {});

}  // namespace palmette::language

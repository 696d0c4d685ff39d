// What a stage should compute twice, to stay within some memory.
#pragma once

#include <optional>

#include "distributed/pipeline/stage_pass.h"

namespace palmette::language {

/// A stage's layers, for one micro-batch.
struct Chain {
  struct Layer {
    double seconds = 0;  ///< Forward.
    double output = 0;   ///< The rest are bytes.
    double kept = 0;     ///< For the backward pass, with the input.
    double scratch = 0;  ///< Of the backward pass.
    bool repeatable = true;
    double left = 0;  ///< What that pass leaves for a later weight gradient.
  };

  int first = 0;
  std::vector<Layer> layers;
  int in_flight = 1;  ///< Micro-batches that are held at once.

  [[nodiscard]] double peak_of(const distributed::RecomputePlan& recompute_plan) const;
  [[nodiscard]] std::vector<bool> repeatables() const;
};

/// Marks layers for recompute_plan_of, those that save most for their time first, until the chain fits or none is left.
std::vector<bool> greedy_recomputation(const Chain& chain, double budget);

/// Returns the fastest plan within the budget that the search finds, or nothing if it finds none.
std::optional<distributed::RecomputePlan> fastest_recompute_plan(const Chain& chain, double budget);

}  // namespace palmette::language

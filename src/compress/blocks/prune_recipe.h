// The options of pruning that do not depend on where the model comes from.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compress/layer/solver.h"
#include "palmette/jobs/prune.h"

namespace palmette::compress {

/// What is done to each block, checked and with every default resolved.
struct PruneRecipe {
  explicit PruneRecipe(const PruneOptions& options);

  [[nodiscard]] std::vector<std::string> active_methods() const;
  [[nodiscard]] bool removes_channels() const { return pattern.scope == Scope::kChannels; }
  /// The type in which recovery multiplies.
  [[nodiscard]] at::ScalarType recovery_type(at::Device device) const;

  SolverChain chain;
  Pattern pattern;
  std::optional<Options> recovery;
  std::optional<Options> owl;
  uint64_t seed;
};

/// Which layers `include` and `skip` leave. Without `include`, the choice starts from the `usual` ones.
std::vector<bool> chosen_layers(const PruneOptions& options, const std::vector<std::string>& names,
                                std::vector<bool> usual);

}  // namespace palmette::compress

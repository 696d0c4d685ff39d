#pragma once

#include <optional>
#include <vector>

#include "io/json.h"
#include "models/block.h"
#include "palmette/jobs/prune.h"
#include "prune/solver.h"

namespace palmette::jobs {

/// The options of a pruning run, checked and with every default resolved.
struct PrunePlan {
  /// Checks what can be checked without the model.
  explicit PrunePlan(const PruneOptions& options);

  /// Chooses the window and the layers.
  void fit_to(const models::DecoderConfig& config, const PruneOptions& options);

  /// Everything here that affects the pruned weights.
  [[nodiscard]] io::Json describe(const PruneOptions& options) const;

  [[nodiscard]] int64_t windows() const { return samples + held_out; }

  [[nodiscard]] bool removes_channels() const { return pattern.scope == prune::Scope::kChannels; }

  prune::SolverChain chain;
  prune::Pattern pattern;
  std::optional<Options> recovery;
  std::optional<Options> owl;
  int64_t samples;
  int64_t held_out;
  uint64_t seed;
  int64_t memory_bytes;
  std::optional<at::ScalarType> packed_type;
  int64_t window = 0;
  std::vector<models::LinearSpec> specs;
  std::vector<std::vector<size_t>> layers;  ///< Indices into `specs`, for each block up to the last that has any.

 private:
  [[nodiscard]] std::vector<std::string> active_methods() const;
};

}  // namespace palmette::jobs

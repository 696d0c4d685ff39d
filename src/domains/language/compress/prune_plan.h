#pragma once

#include <optional>
#include <vector>

#include "compress/blocks/prune_recipe.h"
#include "domains/language/compress/decoder_block.h"
#include "domains/language/model/block.h"
#include "io/json.h"

namespace palmette::language {

/// The options of a pruning run, checked and with every default resolved.
struct PrunePlan : compress::PruneRecipe {
  /// Checks what can be checked without the model.
  explicit PrunePlan(const PruneOptions& options);

  /// Chooses the window and the layers.
  void fit_to(const DecoderConfig& config, const PruneOptions& options);

  /// Refuses a window or a number of windows that the free memory cannot hold.
  void require_fits(const DecoderConfig& config, const PruneOptions& options, at::Device device) const;

  /// Everything here that affects the pruned weights.
  [[nodiscard]] io::Json describe(const PruneOptions& options) const;

  [[nodiscard]] int64_t windows() const { return samples + held_out; }
  [[nodiscard]] DecoderBlock::Plan block_plan(int64_t index) const {
    return {layers[index], samples, held_out, index + 1 == std::ssize(layers)};
  }

  int64_t samples;
  int64_t held_out;
  int64_t memory_bytes;
  std::optional<at::ScalarType> packed_type;
  int64_t window = 0;
  std::vector<std::vector<LinearSpec>> specs;  ///< For each block.
  std::vector<std::vector<size_t>> layers;     ///< Indices into `specs`, for each block up to the last that has any.
};

}  // namespace palmette::language

// The seam between pruning and a model: Palmette's own decoders and any PyTorch module both stand behind it.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <set>
#include <string>
#include <vector>

#include <optional>
#include "compress/blocks/emphasis.h"
#include "nn/modules.h"

namespace palmette::compress {

/// A layer to be pruned.
struct BlockLayer {
  std::string name;
  std::string kind;      ///< The name within its block.
  nn::Linear* linear;    ///< The block multiplies by this. It is float32, and is changed in place.
  size_t input;          ///< Layers that read the same tensor have the same number, and share its statistics.
  bool feeds_attention;  ///< It makes queries, keys or values.
  at::ScalarType weight_type = at::kFloat;  ///< As the model stores them.
  at::ScalarType bias_type = at::kFloat;
  bool routed = false;             ///< Which rows it gets depends on the stream, as for an expert.
  std::optional<size_t> residual;  ///< The number of the stream to which its output is added, if that can be observed.
  Emphasis emphasis;               ///< For its rounding.
};

/// A block with its inputs: windows that came through the pruned blocks before it, and through the dense ones.
class CalibratedBlock {
 public:
  enum class Stream : uint8_t { kPruned, kDense };
  /// Gets rows [tokens, width] of a numbered input: any number of times for one window, or never.
  using Observer = std::function<void(size_t, const at::Tensor&)>;

  virtual ~CalibratedBlock() = default;

  /// Runs the block at least as far as these inputs.
  virtual void observe(Stream stream, int64_t window, const std::set<size_t>& inputs, const Observer& observer) = 0;
  /// Runs the block on each window and keeps the outputs for the next block. Calls `tick` after each.
  virtual void advance(Stream stream, const std::function<void()>& tick) = 0;
  /// Returns the block's output for a window of the pruned stream, as [..., channels]. It records gradients if they are
  /// enabled.
  virtual at::Tensor output(int64_t window) = 0;
  /// Returns the dense block's output for a window, as `advance` kept it.
  virtual at::Tensor target(int64_t window) = 0;
  /// Sets the type in which recovery multiplies. It is called before recovery.
  virtual void train_in(at::ScalarType type) = 0;

  [[nodiscard]] int64_t windows() const { return samples + held_out; }

  int64_t index = 0;
  std::vector<BlockLayer> layers;
  int64_t samples = 0;                      ///< The windows that are fitted,
  int64_t held_out = 0;                     ///< and those that follow them.
  bool last = false;                        ///< No block reads its outputs.
  bool recoverable = true;                  ///< It can be differentiated, and its streams have the same shapes.
  bool normalised = true;                   ///< What reads its output divides each token by its size.
  std::function<void()> on_pruned = [] {};  ///< Called when its layers are final, before the pruned stream advances.
};

}  // namespace palmette::compress

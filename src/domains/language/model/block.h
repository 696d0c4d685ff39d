#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "domains/language/model/config.h"
#include "domains/language/model/rotary.h"
#include "nn/modules.h"
#include "ops/nn/attention.h"
#include "ops/nn/cross_entropy.h"

namespace palmette::language {

/// The four tensors that a block's linear layers read. Layers that share one share its statistics.
enum BlockInput : uint8_t { kAttentionIn, kAttentionOut, kMlpIn, kMlpOut, kBlockInputs };

/// One linear layer of a block, before any weights are read.
struct LinearSpec {
  std::string name;  ///< Within the block, such as "mlp.c_fc".
  BlockInput input;
  int64_t outputs;
  int64_t inputs;
  bool biased;
};

/// Lists a block's linear layers, in the order in which they run.
std::vector<LinearSpec> linear_specs(const DecoderConfig& config);

/// The number of weights in a block's linear layers.
int64_t block_weights(const DecoderConfig& config);

/// Sequences of equal length that grow together, and their keys and values.
struct Sequences {
  int64_t batch = 0;
  int64_t length = 0;
  std::vector<at::Tensor> keys;  ///< For each block, [batch, key heads, capacity, width].
  std::vector<at::Tensor> values;
};

/// Where some rows of a block's input stand. It is made once for all the blocks.
struct TokenPositions {
  /// Places `rows` sequences of `positions` tokens. With a cache, the positions follow those in it, and a block adds
  /// their keys and values to it.
  TokenPositions(const DecoderConfig& config, int64_t rows, int64_t positions, at::Device device,
                 const Sequences* sequences = nullptr);
  /// One row of packed sequences, with each token's position in its own.
  TokenPositions(const DecoderConfig& config, const at::Tensor& positions, std::vector<ops::Segment> packed,
                 at::Device device);

  /// One more token of each of some sequences, whose position is a tensor [1] on the device. It attends to their whole
  /// cache under a mask, so that the work is the same at every position and can be replayed.
  TokenPositions(const DecoderConfig& config, const at::Tensor& position, const Sequences& sequences);

  int64_t batch = 1;
  const Sequences* cache = nullptr;
  std::optional<Rotation> rotate;
  ops::Segments segments;
  std::map<int64_t, at::Tensor> masks;  ///< For one more token: ops::cache_mask for each size of window.
  at::Tensor slots;  ///< Where in the cache, if they have one, packed tokens put their keys and values.
};

/// The collectives that join a model to its other slices, if it has only some of the heads, the MLPs' channels and the
/// tokens.
struct TensorParallelHooks {
  std::function<at::Tensor(const at::Tensor&)> fork;  ///< For what every slice reads: its gradient is their sum.
  std::function<at::Tensor(const at::Tensor&)> join;  ///< Sums the slices' fresh outputs, in place.
  ops::ClassShare tokens;
};

/// The residual stream, with the last layer's output not yet added: a GPU adds it within the next norm.
struct ResidualStream {
  [[nodiscard]] at::Tensor sum() const { return ops::add_residual(x, delta); }

  at::Tensor x;      ///< [batch, positions, hidden]
  at::Tensor delta;  ///< It may be undefined. It is used up by one sum or one block.
};

/// Attention and an MLP, each with a norm and a residual sum.
struct Block {
  /// Gets each input of the linear layers, as [tokens, width].
  using Observer = std::function<void(BlockInput, const at::Tensor&)>;

  std::shared_ptr<const DecoderConfig> config;
  int64_t index = 0;
  std::vector<nn::Linear> linears;  ///< As linear_specs lists them.
  nn::Norm attention_norm, mlp_norm, query_norm, key_norm;
  std::shared_ptr<const TensorParallelHooks> hooks;  ///< Null for a whole block.

  /// Runs the block on x [batch, positions, hidden]. The placements share out its rows, in order; by default all start
  /// at position 0.
  [[nodiscard]] at::Tensor forward(const at::Tensor& x, std::span<const TokenPositions> placements = {}) const;

  [[nodiscard]] ResidualStream forward(const ResidualStream& stream, std::span<const TokenPositions> placements) const;
  /// The two halves of the forward pass: attention, and then the MLP.
  [[nodiscard]] at::Tensor attention_half(const at::Tensor& x, std::span<const TokenPositions> placements) const;
  [[nodiscard]] at::Tensor mlp_half(const at::Tensor& x) const;

  /// What the query, key and value layers read, as [tokens, hidden].
  [[nodiscard]] at::Tensor attention_input(const at::Tensor& x) const;

  /// Runs only as far as the last linear layer's input.
  void observe(const at::Tensor& x, const Observer& observer) const;

 private:
  [[nodiscard]] at::Tensor attend(const at::Tensor& input, int64_t batch,
                                  std::span<const TokenPositions> placements) const;
  [[nodiscard]] at::Tensor attend_at(const TokenPositions& place, at::Tensor q, at::Tensor k, at::Tensor v) const;
  [[nodiscard]] at::Tensor forked(const at::Tensor& x) const { return hooks && x.defined() ? hooks->fork(x) : x; }
  /// The stream's sum, and what a half's layers read of it, as [tokens, hidden].
  [[nodiscard]] ops::Normalised entered(const ResidualStream& stream, const nn::Norm& norm,
                                        const nn::Linear& reader) const;
  /// The stream after `layer` has written to it.
  [[nodiscard]] ResidualStream written(const nn::Linear& layer, const at::Tensor& input, const nn::Norm& norm,
                                       const at::Tensor& x) const;
  [[nodiscard]] ResidualStream after_attention(const ResidualStream& stream, std::span<const TokenPositions> placements,
                                               const Observer& observer = {}) const;
  [[nodiscard]] ResidualStream after_mlp(const ResidualStream& stream, const Observer& observer = {}) const;
};

}  // namespace palmette::language

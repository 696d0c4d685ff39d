#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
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
enum BlockInput : uint8_t { kAttentionIn, kAttentionOut, kMlpIn, kMlpOut };

/// The residual stream on entering each half, as an observer is told it.
inline constexpr size_t kAttentionStream = SIZE_MAX - 1, kMlpStream = SIZE_MAX;

/// One linear layer of a block, before any weights are read.
struct LinearSpec {
  std::string name;  ///< Within the block, such as "mlp.c_fc".
  BlockInput input;
  int64_t outputs;
  int64_t inputs;
  bool biased;
  std::vector<int64_t> parts;  ///< If its outputs are those of several layers, their sizes.
  int64_t expert = -1;

  /// The number of the tensor that it reads. Each expert has two of its own.
  [[nodiscard]] size_t input_number() const { return input + 2 * (expert + 1); }
};

/// Lists a block's linear layers, in the order in which they run.
std::vector<LinearSpec> linear_specs(const DecoderConfig& config, int64_t block);

/// The number of weights in the linear layers of the last block, which no other exceeds in practice.
int64_t block_weights(const DecoderConfig& config);
/// Those of them that one token meets.
int64_t active_block_weights(const DecoderConfig& config);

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

  /// One more token of each sequence of some groups. Their positions are a tensor on the device, so that the work can
  /// be replayed.
  TokenPositions(at::Tensor positions, std::vector<const Sequences*> groups)
      : batch(positions.size(0)), next_positions(std::move(positions)), next_of(std::move(groups)) {}

  int64_t batch = 1;
  int64_t terms = 0;  ///< Of the loss, if not every token has one.
  const Sequences* cache = nullptr;
  std::vector<Rotation> rotations;  ///< One for each of the config's rotaries.
  ops::Segments segments;
  at::Tensor next_positions;
  std::vector<const Sequences*> next_of;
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

/// Attention, and an MLP or a mixture of experts, each with a norm and a residual sum.
struct Block {
  /// Gets each input of the linear layers, as [tokens, width], with its LinearSpec::input_number.
  using Observer = std::function<void(size_t, const at::Tensor&)>;

  std::shared_ptr<const DecoderConfig> config;
  int64_t index = 0;
  std::vector<nn::Linear> linears;  ///< As linear_specs lists them.
  nn::Norm attention_norm, mlp_norm, query_norm, key_norm, attention_out_norm, mlp_out_norm;
  at::Tensor router;                                 ///< [experts, hidden], if it has experts.
  std::vector<ops::RoutedMatrices> routed;           ///< The experts' layers again, if a device decodes with them.
  std::shared_ptr<const TensorParallelHooks> hooks;  ///< Null for a whole block.

  /// Runs the block on x [batch, positions, hidden]. The placements share out its rows, in order; by default all start
  /// at position 0.
  [[nodiscard]] at::Tensor forward(const at::Tensor& x, std::span<const TokenPositions> placements = {}) const;

  [[nodiscard]] ResidualStream forward(const ResidualStream& stream, std::span<const TokenPositions> placements) const;
  /// The two halves of the forward pass: attention, and then the MLP. If the two are parallel, the first does both.
  /// `terms` is as TokenPositions has it.
  [[nodiscard]] at::Tensor attention_half(const at::Tensor& x, std::span<const TokenPositions> placements) const;
  [[nodiscard]] at::Tensor mlp_half(const at::Tensor& x, int64_t terms = 0) const;

  /// The layers of the MLP, or of each expert in turn.
  [[nodiscard]] std::span<const nn::Linear> mlp_layers() const {
    return std::span(linears).subspan(config->names.attention_in.size() + 1);
  }

  /// Runs only about as far as the input with the number `last`.
  void observe(const at::Tensor& x, size_t last, const Observer& observer) const;

  /// What the attention's last layer reads, from the outputs of its first ones, which are [tokens, outputs].
  [[nodiscard]] at::Tensor attend(std::vector<at::Tensor> projections, int64_t batch,
                                  std::span<const TokenPositions> placements) const;

 private:
  [[nodiscard]] at::Tensor attend_at(const TokenPositions& place, at::Tensor q, at::Tensor k, at::Tensor v) const;
  /// Returns the queries, keys and values in those outputs, each as [tokens, heads, width].
  [[nodiscard]] std::vector<at::Tensor> as_heads(std::vector<at::Tensor> qkv) const;
  [[nodiscard]] at::Tensor normalised_heads(const at::Tensor& x, const nn::Norm& norm, int64_t all_heads) const;
  [[nodiscard]] at::Tensor forked(const at::Tensor& x) const { return hooks && x.defined() ? hooks->fork(x) : x; }
  /// The stream's sum, and what a half's layers read of it, as [tokens, hidden].
  [[nodiscard]] ops::Normalised entered(const ResidualStream& stream, const nn::Norm& norm,
                                        const nn::Linear& reader) const;
  /// The output of a layer whose inputs are shared among the slices.
  [[nodiscard]] at::Tensor joined(const nn::Linear& layer, const at::Tensor& input) const;
  /// The stream x after a half has written `delta` to it. `norm` is the half's own, and `out_norm` that of delta.
  [[nodiscard]] ResidualStream written(const at::Tensor& x, at::Tensor delta, const nn::Norm& norm,
                                       const nn::Norm& out_norm) const;
  [[nodiscard]] ResidualStream after_attention(const ResidualStream& stream, std::span<const TokenPositions> placements,
                                               const Observer& observer = {}) const;
  [[nodiscard]] ResidualStream after_mlp(const ResidualStream& stream, int64_t terms,
                                         const Observer& observer = {}) const;
};

}  // namespace palmette::language

#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "models/config.h"
#include "models/modules.h"

namespace palmette::models {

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

/// In the order in which they run.
std::vector<LinearSpec> linear_specs(const DecoderConfig& config);

/// The number of weights in a block's linear layers.
int64_t block_weights(const DecoderConfig& config);

/// The keys and values of the positions so far, each [batch, key heads, capacity, width].
struct KeyValueCache {
  at::Tensor keys;
  at::Tensor values;
  int64_t length = 0;
};

/// Attention and an MLP, each with a norm and a residual sum.
struct Block {
  /// Gets each input of the linear layers, as [tokens, width].
  using Observer = std::function<void(BlockInput, const at::Tensor&)>;

  std::shared_ptr<const DecoderConfig> config;
  int64_t index = 0;
  std::vector<Linear> linears;  ///< As linear_specs lists them.
  Norm attention_norm, mlp_norm, query_norm, key_norm;

  /// x is [batch, positions, hidden]. With a cache, the positions follow those in it, and are added to it.
  [[nodiscard]] at::Tensor forward(const at::Tensor& x, KeyValueCache* cache = nullptr) const;

  /// What the query, key and value layers read, as [tokens, hidden].
  [[nodiscard]] at::Tensor attention_input(const at::Tensor& x) const;

  /// Runs only as far as the last linear layer's input.
  void observe(const at::Tensor& x, const Observer& observer) const;

 private:
  [[nodiscard]] at::Tensor attend(const at::Tensor& input, int64_t batch, KeyValueCache* cache) const;
  at::Tensor run(const at::Tensor& x, KeyValueCache* cache, const Observer& observer) const;
};

}  // namespace palmette::models

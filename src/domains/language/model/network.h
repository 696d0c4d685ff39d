#pragma once

#include <map>

#include "domains/language/model/packed_batch.h"
#include "domains/language/model/vision.h"

namespace palmette::language {

/// A decoder before any of its weights is in memory.
struct Blueprint {
  DecoderConfig config;
  bool tied = false;
  /// A tensor's first value, on the CPU. It is asked in the order of tensor_specs, though some may be left out.
  std::function<at::Tensor(const TensorSpec&)> make;
  bool sharded = false;          ///< Its gradients and its optimizer will be shared out.
  std::map<Part, double> rates;  ///< Factors of the optimizer's rate, where they are not 1. A part with 0 is frozen.
  bool keeps_zeros = false;      ///< The adapters of pruned matrices act only on the entries that were kept.
  at::ScalarType stored_type = at::kFloat;  ///< In which its files are written.

  [[nodiscard]] double rate_of(Part part) const { return rates.contains(part) ? rates.at(part) : 1; }
  /// The weights that take as much memory in training as so many of this part.
  [[nodiscard]] double load_of(Part part, int64_t weights) const {
    return static_cast<double>(weights) / (rate_of(part) > 0 ? 1 : 3);
  }
};

/// Returns the blueprint with zeros for the trained weights, for when they will be overwritten.
Blueprint zeros_like(const Blueprint& blueprint);
/// Returns it with no trained weight. Its passes within a step take the step's type and record nothing.
Blueprint frozen(Blueprint blueprint);
/// Returns the blueprint with its tensors on the meta device.
Blueprint shapes_like(Blueprint blueprint);

/// A decoder in memory, for training.
class Network {
 public:
  /// How the forward and backward passes run.
  struct Passes {
    at::ScalarType type = at::kFloat;  ///< Of the products. Weights, gradients and the residual stream are float32.
    bool recompute = false;            ///< Keep only each block's input, and run it again in the backward pass.
    at::Device device = at::kCPU;
    std::shared_ptr<const TensorParallelHooks> hooks;
  };

  /// What the layers read besides the stream. The tensors are [batch, positions]; ops::kNoTarget leaves a target out.
  struct Batch {
    at::Tensor ids, targets;
    TokenPositions place;
    /// The fields that only a packed batch has. Its targets are those of the `scored` positions.
    at::Tensor positions, scored, image_places;
    std::function<at::Tensor()> images;
  };

  /// Builds the network from the blueprint's tensors. It lacks any layer whose tensor is undefined.
  Network(const Blueprint& blueprint, Passes passes);

  [[nodiscard]] const DecoderConfig& config() const { return *config_; }
  [[nodiscard]] at::ScalarType stored_type() const { return stored_type_; }
  /// The parameters that are not frozen.
  [[nodiscard]] const std::vector<Parameter>& parameters() const { return parameters_; }
  /// The numbers of each block's parameters.
  [[nodiscard]] std::vector<std::vector<size_t>> blocks() const;

  /// An optional hook, called before each block's forward and backward pass in training.
  std::function<void(size_t)> on_block;

  [[nodiscard]] Batch batch_of(const at::Tensor& ids, const at::Tensor& targets) const;
  [[nodiscard]] Batch batch_of(const PackedBatch& packed) const;
  [[nodiscard]] at::Tensor loss(const Batch& batch) const { return head_loss(last_stream(batch), batch.targets); }
  /// Returns each target's loss, with the logits divided by the temperature.
  [[nodiscard]] at::Tensor token_losses(const Batch& batch, double temperature = 1) const;
  /// The summed loss. A frozen teacher's probabilities make up the share `taught` of each target.
  [[nodiscard]] at::Tensor loss(const at::Tensor& ids, const at::Tensor& targets, const Network* teacher = nullptr,
                                double taught = 0) const;
  /// Returns the layer's hidden state; the last layer returns the loss. The first layer does not read x.
  [[nodiscard]] at::Tensor run_layer(int layer, const at::Tensor& x, const Batch& batch) const;

  /// Whether the parameter is the weight of a block's linear layer, on which keep_only then works as Linear's does.
  [[nodiscard]] bool in_block(size_t parameter) const;
  void keep_only(size_t parameter, const at::Tensor& mask, const at::Tensor& values);

  /// Returns a tensor by name. It is undefined if the network lacks it.
  [[nodiscard]] const at::Tensor& tensor(const std::string& name) const { return tensors_.at(name); }
  /// Returns a tensor's value, with any adapter added.
  [[nodiscard]] at::Tensor merged(const std::string& name) const;
  /// Returns all the merged tensors, as transformers stores them.
  [[nodiscard]] std::map<std::string, at::Tensor> stored_tensors() const;
  /// Returns a network that stays as this is now, without its adapters. It shares the frozen weights.
  [[nodiscard]] Network snapshot() const;

  // For decoding.
  [[nodiscard]] at::Device device() const { return passes_.device; }
  [[nodiscard]] at::Tensor embed(const Batch& batch) const;
  [[nodiscard]] std::vector<Block> copies_of_blocks() const;
  [[nodiscard]] at::Tensor head_input(const at::Tensor& stream) const;
  [[nodiscard]] const at::Tensor& head() const;

 private:
  [[nodiscard]] const at::Tensor& weight_of(const std::string& module) const;
  [[nodiscard]] at::ScalarType product_type() const;
  [[nodiscard]] at::Tensor last_stream(const Batch& batch) const;
  [[nodiscard]] at::Tensor head_loss(const at::Tensor& stream, const at::Tensor& targets,
                                     const ops::Teacher& teacher = {}) const;

  std::shared_ptr<const DecoderConfig> config_;
  bool tied_;
  at::ScalarType stored_type_;
  Passes passes_;
  std::vector<Parameter> parameters_;
  std::map<std::string, at::Tensor> tensors_;
  std::optional<VisionTower> tower_;
  std::vector<Block> blocks_;
  std::vector<std::vector<at::Tensor>> block_parameters_;
};

/// A block's first half. After the last block's, only the scored positions matter.
at::Tensor attended(const Block& block, const at::Tensor& x, const Network::Batch& batch);

}  // namespace palmette::language

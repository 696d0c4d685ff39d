// Which tensors a decoder has, by their names in transformers, and how they make up its modules.
#pragma once

#include <functional>

#include "domains/language/model/block.h"
#include "io/tensors/tensor_piece.h"
#include "palmette/core/parameter.h"

namespace palmette::language {

inline constexpr const char* kConnectorName = "model.connector.modality_projection.proj.weight";

/// The full name of a block's module, such as "transformer.h.3.mlp.c_fc".
std::string module_name(const DecoderConfig& config, int64_t block, const std::string& module);
std::string tokens_name(const DecoderConfig& config);
inline std::string head_name(const DecoderConfig& config) { return config.names.head + ".weight"; }

/// A decoder is a list of layers: the embedding, the two halves of each block, and the head with the loss.
enum LayerKind : uint8_t { kEmbeddingLayer, kAttentionLayer, kMlpLayer, kHeadLayer, kLayerKinds };

inline bool in_block(LayerKind kind) { return kind == kAttentionLayer || kind == kMlpLayer; }
inline int layer_count(const DecoderConfig& config) { return static_cast<int>(2 * config.layers + 2); }
LayerKind kind_of_layer(const DecoderConfig& config, int layer);

/// The part of a model that a tensor belongs to.
enum class Part : uint8_t { kLanguage, kVision, kConnector, kAdapter };

/// Whether a layer of a block has an adapter.
bool is_adapted(const DecoderConfig& config, const LinearSpec& layer);
/// The name of the factor 'A' or 'B' of a matrix's adapter.
std::string adapter_name(const std::string& weight, char factor);

/// One tensor of a model, before it is read.
struct TensorSpec {
  std::string name;
  std::vector<int64_t> shape;
  Role role;
  bool transposed = false;          ///< Files hold it as [in, out].
  int layer = 0;                    ///< The first that reads it.
  std::optional<BlockInput> reads;  ///< What its module does, if that is a linear layer of a block.
  Part part = Part::kLanguage;
  std::vector<int64_t> parts;              ///< As LinearSpec has them.
  std::optional<io::TensorPiece> stacked;  ///< Where an expert's matrix is in files that stack the experts.
};

/// Lists a model's tensors. An encoder and its connector belong to the first layer.
std::vector<TensorSpec> tensor_specs(const DecoderConfig& config, bool tied);
double weight_count(const DecoderConfig& config, bool tied);

/// Turns a model's tensors into those of its files.
class FileTensors {
 public:
  FileTensors(const DecoderConfig& config, at::ScalarType type)
      : stacks_(config.mixture && config.mixture->written_stacked),
        experts_(config.mixture ? config.mixture->experts : 0),
        type_(type) {}

  /// Takes the next tensor in the order of tensor_specs. Returns the name and the value to write, unless it is part of
  /// a stack that is not yet whole.
  std::optional<std::pair<std::string, at::Tensor>> add(const TensorSpec& spec, const at::Tensor& value);

 private:
  bool stacks_;
  int64_t experts_;
  at::ScalarType type_;
  std::map<std::string, std::vector<at::Tensor>> waiting_;
};

using TensorByName = std::function<at::Tensor(const std::string&)>;
using LinearByName = std::function<nn::Linear(const std::string& weight, const at::Tensor& bias)>;

/// Returns x, which it adds to the list unless it is frozen or missing.
inline at::Tensor noted_if_trained(const at::Tensor& x, std::vector<at::Tensor>& list) {
  return x.defined() && x.requires_grad() ? list.emplace_back(x) : x;
}

nn::Norm assemble_norm(const DecoderConfig& config, const std::string& module, const TensorByName& tensor);
Block assemble_block(const std::shared_ptr<const DecoderConfig>& config, int64_t index, const TensorByName& tensor,
                     const LinearByName& linear);

}  // namespace palmette::language

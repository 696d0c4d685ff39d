#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <string>

#include "domains/language/model/block.h"
#include "domains/language/model/config.h"
#include "domains/language/model/layout.h"
#include "io/tensors/weights.h"

namespace palmette::language {

DecoderConfig read_config(io::ModelSource& source);

/// A model on disk. Its parts are read, as float32, only when asked for, so it may be larger than memory.
class LanguageModel {
 public:
  /// The output layer is read in slices of this many tokens.
  static constexpr int64_t kHeadSlice = 3072;

  enum class Use : uint8_t {
    kAnything,
    kDecoding,  ///< The matrices keep their stored type, may leave out their zeros, and can only be run.
    kOneStep,   ///< The same, for a device that drops them after a step, and so gains nothing from packing them.
  };

  /// Checks that every tensor is there, has its shape and is finite, and that the files hold no other weights.
  LanguageModel(io::ModelSource& source, at::Device device, const EventSink& sink = {});

  [[nodiscard]] const DecoderConfig& config() const { return *config_; }
  [[nodiscard]] const io::Weights& weights() const { return weights_; }
  [[nodiscard]] io::Weights& weights() { return weights_; }
  [[nodiscard]] at::Device device() const { return device_; }
  [[nodiscard]] int64_t parameters() const { return parameters_; }

  /// Sets the embeddings of images. From now on, the id -1 - i stands for row i of them.
  void show(at::Tensor rows) { image_rows_ = std::move(rows); }
  /// Returns the embeddings of ids [batch, positions], which are on the CPU.
  [[nodiscard]] at::Tensor embed(const at::Tensor& ids, int64_t first_position = 0) const;
  [[nodiscard]] Block load_block(int64_t index, Use use = Use::kAnything) const;
  /// What turns the last block's output into the output layer's input.
  struct Ending {
    std::optional<nn::Norm> norm;
    at::Tensor projection;
    double scale;

    at::Tensor operator()(const at::Tensor& x) const;
  };
  [[nodiscard]] Ending load_ending() const;
  /// The embeddings as tables on the device.
  struct Tables {
    at::Tensor tokens, projection, positions;  ///< The last two may be undefined.
    double scale;

    /// Returns the embeddings [batch, 1, hidden] of one token of each sequence. Both arguments are on the device.
    at::Tensor operator()(const at::Tensor& ids, const at::Tensor& places) const;
  };
  /// Loads the embedding tables. `head` is the output layer, whose weight serves again if the two are tied.
  [[nodiscard]] Tables load_tables(const nn::Linear& head) const;
  [[nodiscard]] nn::Linear load_head_slice(int64_t first_token) const;

  /// The whole output layer, for decoding.
  [[nodiscard]] nn::Linear load_head() const;

  /// A block's matrices, and then all of the model's with the embedding and the output layer.
  [[nodiscard]] std::vector<io::MatrixName> block_matrices(int64_t index) const;
  [[nodiscard]] std::vector<io::MatrixName> matrices() const;

  /// The most that these take when loaded for decoding.
  [[nodiscard]] int64_t block_bytes(int64_t index) const;
  [[nodiscard]] int64_t head_bytes() const { return decoding_bytes(head_); }

  [[nodiscard]] int64_t table_bytes() const;
  /// The type in which decoding multiplies and keeps its cache: float32 on the CPU, and elsewhere the weights' own.
  [[nodiscard]] at::ScalarType decoding_type() const;
  /// A tensor by its name in transformers, as a float32 copy on the device.
  [[nodiscard]] at::Tensor load(const std::string& name, bool transposed = false) const;
  /// Whether the output layer is the embedding.
  [[nodiscard]] bool tied() const { return head_ == tokens_; }
  /// Ties them if the config asks for that, and the files hold two equal tensors. The output layer's is then unread.
  void tie_equal_tables();

  /// A tensor's name in the files, from its name in transformers.
  [[nodiscard]] std::string stored_name(const std::string& name) const;

 private:
  void find_stacks();
  void verify_all(const EventSink& sink);
  void require_all_read(const std::string& origin) const;
  [[nodiscard]] nn::Linear load_linear(const io::MatrixName& matrix, const at::Tensor& bias, Use use) const;
  /// The matrix, if it is packed and stays so on this device.
  [[nodiscard]] const ops::PanelMatrix* device_panels(const std::string& name) const;
  [[nodiscard]] at::Tensor uploaded(const at::Tensor& stored, at::ScalarType type) const;
  [[nodiscard]] int64_t decoding_bytes(const std::string& name) const;
  [[nodiscard]] nn::Norm load_norm(const std::string& module) const;

  std::shared_ptr<const DecoderConfig> config_;
  io::Weights weights_;
  at::Device device_;
  bool base_omitted_;
  std::string tokens_;  // The two are the same if tied.
  std::string head_;
  std::map<std::string, std::string> renamed_;  // The experts and routers of files that stack the experts.
  int64_t parameters_ = 0;
  at::Tensor image_rows_;
};

}  // namespace palmette::language

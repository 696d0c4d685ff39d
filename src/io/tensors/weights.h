#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <vector>

#include "core/file.h"
#include "io/hub/model_source.h"
#include "io/tensors/packed_file.h"
#include "io/tensors/safetensors.h"

namespace palmette::io {

/// Refuses a folder that holds a PEFT adapter, which transformers would apply.
void require_no_adapter(ModelSource& source);

/// A model's safetensors files, sharded, packed or neither. Nothing is held in memory: each read maps just what it asks
/// for. A TensorPiece's name serves as that of a tensor.
class Weights {
 public:
  /// Refuses a folder from which transformers would load other weights, or an adapter besides.
  explicit Weights(ModelSource& source);

  [[nodiscard]] bool contains(const std::string& name) const { return tensors_.contains(name); }
  /// The names of the floating-point tensors.
  [[nodiscard]] std::vector<std::string> weight_names() const;
  [[nodiscard]] std::vector<int64_t> shape(const std::string& name) const { return find(name).entry.shape; }
  /// Returns a tensor's type, and refuses anything but float32, float16 and bfloat16.
  [[nodiscard]] at::ScalarType dtype(const std::string& name) const;

  /// Rows [begin, end) in their stored type, or in float32 from int8. The tensor may be a read-only view of the file.
  [[nodiscard]] at::Tensor view(const std::string& name, int64_t begin = 0, int64_t end = INT64_MAX) const;

  /// A matrix laid out for decoding. One that is packed is read in place.
  [[nodiscard]] ops::PanelMatrix panels(const MatrixName& matrix) const;
  /// The most that this takes in memory.
  [[nodiscard]] int64_t stored_bytes(const std::string& name) const;

  /// The rows at `indices` (int64, on the CPU), as float32.
  [[nodiscard]] at::Tensor gather(const std::string& name, const at::Tensor& indices) const;

  /// Refuses a tensor that is missing, has another shape or type, or holds NaN or infinity.
  void verify(const std::string& name, const std::vector<int64_t>& expected_shape) const;

  /// The shards, and their index if there is one.
  [[nodiscard]] const std::vector<fs::path>& files() const { return paths_; }

  [[nodiscard]] const std::vector<File>& shards() const { return shards_; }
  /// The packed file, or null if the model is not packed. A packed file is the one shard.
  [[nodiscard]] const PackedFile* packed() const { return packed_ ? &*packed_ : nullptr; }

  /// A matrix of that file, or null if the tensor is not one.
  [[nodiscard]] const PackedFile::Matrix* find_packed(const std::string& name) const;

  /// From now on, a matrix reads as this function has it, which returns the outputs at some indices in float32.
  void substitute(const MatrixName& matrix, std::function<at::Tensor(const at::Tensor&)> outputs) {
    substitutes_[matrix.name] = {matrix.transposed, std::move(outputs)};
  }

  /// Overwrites tensors in the copies of files() that `folder` holds, and flushes them to disk.
  void write_into_copy(const fs::path& folder, const std::map<std::string, at::Tensor>& tensors) const;

 private:
  struct Location {
    size_t shard;
    TensorEntry entry;
  };

  struct Substitute {
    bool transposed;
    std::function<at::Tensor(const at::Tensor&)> outputs;
  };

  void add_shard(const fs::path& path);
  void add_packed(const fs::path& path);

  [[nodiscard]] Location find(const std::string& name) const;

  std::string origin_;
  std::vector<fs::path> paths_;
  std::vector<File> shards_;
  std::map<std::string, Location> tensors_;
  std::optional<PackedFile> packed_;
  std::map<std::string, Substitute> substitutes_;
};

}  // namespace palmette::io

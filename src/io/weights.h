#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <vector>

#include "core/file.h"
#include "io/model_source.h"
#include "io/safetensors.h"

namespace palmette::io {

/// A model's safetensors files, sharded or not. Nothing is held in memory: each read maps just what it asks for.
class Weights {
 public:
  explicit Weights(ModelSource& source);

  [[nodiscard]] bool contains(const std::string& name) const { return tensors_.contains(name); }
  [[nodiscard]] const std::vector<int64_t>& shape(const std::string& name) const { return find(name).entry.shape; }
  /// Refuses anything but float32, float16 and bfloat16.
  [[nodiscard]] at::ScalarType dtype(const std::string& name) const;

  /// Rows [begin, end) in their stored type. The tensor may be a read-only view of the file.
  [[nodiscard]] at::Tensor view(const std::string& name, int64_t begin = 0, int64_t end = INT64_MAX) const;

  /// The rows at `indices` (int64, on the CPU), as float32.
  [[nodiscard]] at::Tensor gather(const std::string& name, const at::Tensor& indices) const;

  /// Refuses a tensor that is missing, has another shape or type, or holds NaN or infinity.
  void verify(const std::string& name, const std::vector<int64_t>& expected_shape) const;

  /// The shards, and their index if there is one.
  [[nodiscard]] const std::vector<fs::path>& files() const { return paths_; }

  /// Overwrites tensors in the copies of files() that `folder` holds, and flushes them to disk.
  void write_into_copy(const fs::path& folder, const std::map<std::string, at::Tensor>& tensors) const;

 private:
  struct Location {
    size_t shard;
    TensorEntry entry;
  };

  void add_shard(const fs::path& path);
  [[nodiscard]] const Location& find(const std::string& name) const;

  std::string origin_;
  std::vector<fs::path> paths_;
  std::vector<File> shards_;
  std::map<std::string, Location> tensors_;
};

}  // namespace palmette::io

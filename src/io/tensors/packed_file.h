// packed.safetensors, which docs/guides/packing.md describes.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/progress.h"
#include "io/json.h"
#include "io/tensors/safetensors.h"
#include "ops/packed/panel_matrix.h"

namespace palmette::io {

inline constexpr const char* kPackedFileName = "packed.safetensors";

/// A matrix of a model's files, to be packed.
struct MatrixName {
  std::string name;
  bool transposed = false;  ///< Stored [inputs, outputs].
  at::Tensor input_sizes;   ///< As PanelMatrix::pack takes them.
};

class PackedFile {
 public:
  /// One of the files that were packed.
  struct Original {
    std::string name;
    std::string header;
    int64_t bytes;
    TensorTable tensors;
  };

  struct Matrix {
    ops::PanelMatrix panels;
    bool transposed;
  };

  /// Parses the whole file's bytes, which are then read in place. Refuses a file whose parts disagree.
  PackedFile(const std::shared_ptr<const char>& data, int64_t size, const std::string& origin);

  [[nodiscard]] const std::vector<Original>& originals() const { return originals_; }
  /// Every tensor of the originals is either one or a stack of these,
  [[nodiscard]] const std::map<std::string, Matrix>& matrices() const { return matrices_; }
  /// or in this table as it was.
  [[nodiscard]] const TensorTable& table() const { return table_; }
  /// The packed matrices that make up a tensor of the originals, with their places in its file.
  [[nodiscard]] TensorTable matrices_in(const std::string& name, const TensorEntry& entry) const;
  /// The type that the matrices were converted to; empty if the originals can be restored exactly.
  [[nodiscard]] const std::string& converted_to() const { return converted_to_; }

  /// Writes the originals into a folder. `file` is the one that this was read from.
  void restore(const File& file, const fs::path& folder, const EventSink& sink) const;

 private:
  void add_original(const Json& entry);

  TensorTable table_;
  std::vector<Original> originals_;
  std::map<std::string, Matrix> matrices_;
  std::map<std::string, int64_t>
      pieces_;  // Their number, for each tensor that is packed. It is 0 unless that is a stack.
  std::string converted_to_;
};

/// Packs a model's shards into one file.
class PackedFileWriter {
 public:
  /// Packs a weight [outputs, inputs].
  using Packer = std::function<ops::PanelMatrix(const MatrixName&, const at::Tensor&)>;

  /// `left_out` tensors go. The shards must outlive this.
  PackedFileWriter(const std::vector<File>& shards, std::vector<MatrixName> matrices,
                   const std::vector<std::string>& left_out);

  /// The size of the file without its matrices.
  [[nodiscard]] int64_t other_bytes() const;
  /// Returns the size of each matrix.
  std::vector<ops::PanelMatrix::Size> write(const fs::path& path, const Packer& pack,
                                            const EventSink& sink) const;  // NOLINT(modernize-use-nodiscard)

 private:
  std::vector<MatrixName> matrices_;
  Json files_ = Json::array();
  TensorTable tensors_, plain_;
  std::map<std::string, const File*> shard_of_;
  int64_t header_room_;
};

/// Writes such a file, in which the matrices keep their types unless one is given.
std::vector<ops::PanelMatrix::Size> write_packed_file(const fs::path& path, const std::vector<File>& shards,
                                                      const std::vector<MatrixName>& matrices,
                                                      std::optional<at::ScalarType> type,
                                                      const std::vector<std::string>& left_out, const EventSink& sink);

}  // namespace palmette::io

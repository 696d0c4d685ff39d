#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

#include "core/file.h"
#include "io/json.h"
#include "io/tensors/safetensors.h"
#include "palmette/core/parameter.h"

namespace palmette::io {

/// The type of a safetensors dtype, if it is one that Palmette reads or writes.
std::optional<at::ScalarType> scalar_type_of(const std::string& dtype);

std::string dtype_name(at::ScalarType type);

/// Writes a file a tensor at a time. Tensors stay aligned if they come in order of falling element size.
class SafetensorsWriter {
 public:
  /// The header comes first in the file but is known last: it is padded with spaces to `header_room` bytes.
  SafetensorsWriter(const fs::path& path, int64_t header_room);

  /// What a file with that room takes before its first tensor.
  static int64_t header_bytes(int64_t header_room) { return (header_room / 64 + 2) * 64; }

  void add(const std::string& name, const at::Tensor& tensor);
  void add_copy(const std::string& name, const File& source, const TensorEntry& entry);

  /// Writes the header, and flushes the file to disk. `metadata` maps strings to strings, or is null.
  void finish(const Json& metadata);

 private:
  /// Returns where the bytes go.
  int64_t enter(const std::string& name, const std::string& dtype, at::IntArrayRef shape, int64_t bytes);

  File file_;
  int64_t header_room_;
  int64_t data_bytes_ = 0;
  Json header_ = Json::object();
};

/// Writes a whole file, which appears under its name only when it is on disk.
void write_safetensors(const fs::path& path, const NamedState& tensors, const Json& metadata);

/// Copies an entry's bytes to `offset` in `target`.
void copy_tensor(const File& source, const TensorEntry& entry, const File& target, int64_t offset);

/// Writes the header's length and the header.
void write_safetensors_header(const File& file, const std::string& header);

}  // namespace palmette::io

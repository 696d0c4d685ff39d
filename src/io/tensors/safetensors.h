#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/file.h"

namespace palmette::io {

inline constexpr int64_t kSafetensorsPrefix = sizeof(uint64_t);  ///< The header's length, before the header.

/// One tensor's entry in a safetensors header.
struct TensorEntry {
  std::string dtype;  ///< As the format names it: "F32", "BF16", ...
  std::vector<int64_t> shape;
  int64_t offset;  ///< From the start of the file.
  int64_t bytes;
};

using TensorTable = std::map<std::string, TensorEntry>;

/// The tensors of a safetensors file. They are checked to match their shapes and to cover the data exactly.
TensorTable read_safetensors_table(const File& file);

/// Parses and checks the tensors in a header's JSON, for a file of `file_size` bytes.
TensorTable parse_safetensors_header(std::string_view header, int64_t file_size, const std::string& origin);

/// The header's JSON, as it is in a file or in a file's bytes.
std::string read_safetensors_header(const File& file);
std::string_view safetensors_header_in(std::string_view bytes, const std::string& origin);

/// Lists the tensors in the order that keeps each aligned when they are written one after another.
std::vector<std::pair<std::string, TensorEntry>> widest_first(const TensorTable& table);

/// Whether this names a safetensors file, and no other folder.
bool is_shard_name(const std::string& name);

}  // namespace palmette::io

#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/file.h"

namespace palmette::io {

struct TensorEntry {
  std::string dtype;  ///< As the format names it: "F32", "BF16", ...
  std::vector<int64_t> shape;
  int64_t offset;  ///< From the start of the file.
  int64_t bytes;
};

using TensorTable = std::map<std::string, TensorEntry>;

/// The tensors of a safetensors file. They are checked to match their shapes and to cover the data exactly.
TensorTable read_safetensors_table(const File& file);

/// The same from the header's JSON, for a file of `file_size` bytes.
TensorTable parse_safetensors_header(std::string_view header, int64_t file_size, const std::string& origin);

}  // namespace palmette::io

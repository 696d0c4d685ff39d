// Arrays of numbers in NumPy's .npy and .npz, in IDX and in tables, any of them gzipped.
#pragma once

#include "io/table.h"

namespace palmette::io {

inline constexpr int64_t kLargestArray = int64_t{4} << 30;

/// A file, and for an archive perhaps one array in it, as in "data.npz:inputs".
struct ArrayFile {
  ArrayFile(const fs::path& base, const std::string& text);

  /// An archive without a named array gives its only one, or else the first of `usual` that it has. Every entry is
  /// finite, and the type is as it was stored, or float64 for a table.
  [[nodiscard]] at::Tensor array(const std::vector<std::string>& usual = {}) const;
  /// A matrix is a table without a header, and an archive of vectors one with their names.
  [[nodiscard]] Table table() const;
  [[nodiscard]] bool is_text() const;
  /// Whether it is a whole archive with such an array.
  [[nodiscard]] bool has(const std::string& name) const { return member.empty() && archive.contains(name); }

  fs::path path;
  std::string member;
  std::string bytes;
  std::map<std::string, std::string> archive;
};

/// From the bytes of a .npy or IDX file.
at::Tensor parse_array(std::string_view bytes, const std::string& origin);
/// The bytes of each .npy file in an archive, by its name without that ending.
std::map<std::string, std::string> parse_archive(std::string_view bytes, const std::string& origin);

/// A .npy file of float64.
std::string npy_bytes(const at::Tensor& array);

}  // namespace palmette::io

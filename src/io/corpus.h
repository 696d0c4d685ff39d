#pragma once

#include <cstdint>
#include <string>

#include "core/file.h"

namespace palmette::io {

struct CorpusOptions {
  std::string field;                       ///< The JSON field or table column; by default "text", or the only one.
  int64_t max_bytes = int64_t{256} << 20;  ///< Of the file, after decompression.
  bool prefix_is_enough = false;           ///< Read the start of a larger file instead of refusing it.
};

/// The text of a plain, JSON Lines, JSON or CSV file, gzipped or not. Records are joined by an empty line.
std::string read_corpus(const fs::path& path, const CorpusOptions& options);

/// Whether the file's name says that it holds records.
bool has_fields(const fs::path& path);

/// As read_corpus, from a file's bytes. Its name tells the format; if `partial`, the bytes are only the file's start.
std::string parse_corpus(std::string bytes, const std::string& name, const std::string& field, bool partial);

}  // namespace palmette::io

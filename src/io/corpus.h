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

struct Corpus {
  std::string text;
  bool has_fields = false;  ///< If not, the field that was asked for played no part.
};

/// The text of a plain, JSON Lines, JSON or CSV file, gzipped or not. Records are joined by an empty line.
Corpus read_corpus(const fs::path& path, const CorpusOptions& options);

/// As read_corpus, from a file's bytes. Its name tells the format; if `partial`, the bytes are only the file's start.
Corpus parse_corpus(std::string bytes, const std::string& name, const std::string& field, bool partial);

}  // namespace palmette::io

#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/file.h"

namespace palmette::io {

struct CorpusOptions {
  std::string field;                    ///< The JSON field or table column; by default "text", or the only one.
  std::optional<int64_t> prefix_bytes;  ///< Read about this much, after decompression, instead of the whole file.
};

struct Corpus {
  std::string text;
  bool has_fields = false;  ///< If not, the field that was asked for played no part.
};

/// The text of a plain, JSON Lines, JSON or CSV file, gzipped or not. Records are joined by an empty line.
Corpus read_corpus(const fs::path& path, const CorpusOptions& options);

/// As read_corpus, from a file's bytes. Its name tells the format; if `partial`, the bytes are only the file's start.
Corpus parse_corpus(std::string bytes, const std::string& name, const std::string& field, bool partial);

/// A record, a row, or some lines of a plain text, which is one document.
struct Passage {
  std::string_view text;
  bool opens = true;
  bool closes = true;
};

/// The same texts without holding the file, unless it is a table or one JSON value. Returns whether it has fields.
bool stream_corpus(const fs::path& path, const std::string& field, const std::function<void(const Passage&)>& visit,
                   int piece_bytes = 1 << 20);

/// A prompt from each line of a plain text, or from each record or row; the field is by default "prompt", or as above.
std::vector<std::string> parse_prompts(std::string bytes, const std::string& name, const std::string& field);

}  // namespace palmette::io

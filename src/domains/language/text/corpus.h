// Texts and prompts, from plain text, records or a table.
#pragma once

#include <functional>
#include <optional>

#include "io/text/text_input.h"

namespace palmette::language {

struct TextFile {
  fs::path path;
  std::string field;  ///< The record's field or the table's column; by default "text", or the only one.
  io::Reading reading;
};

struct Corpus {
  std::string text;
  bool has_fields = false;  ///< If not, the field that was asked for played no part.
};

/// The whole text, or that of about so many bytes of the unpacked file. Records are joined by an empty line.
Corpus read_corpus(const TextFile& file, std::optional<int64_t> prefix_bytes = {});

/// A record, a row, or some lines of a plain text, which is one document.
struct Passage {
  std::string_view text;
  bool opens = true;
  bool closes = true;
};

/// Visits the file's texts a passage at a time, without holding the file unless it is one JSON value. Returns whether
/// it has fields.
bool stream_corpus(const TextFile& file, const std::function<void(const Passage&)>& visit,
                   size_t piece_bytes = 1 << 20);

/// A prompt from each line of a plain text, or from each record or row. The field is by default "prompt", or as above.
std::vector<std::string> read_prompts(const TextFile& file);

}  // namespace palmette::language

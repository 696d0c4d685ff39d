#pragma once

#include <set>

#include "io/hub/model_source.h"
#include "io/json.h"

namespace palmette::language {

/// The text of a special token of a tokenizer_config.json, which holds it bare or in an object. Empty if there is none.
std::string token_text(const io::Json& token);

/// A tokenizer.json, and what training needs to know of it.
struct Vocabulary {
  io::Json file;
  int64_t size = 0;
  int64_t end_id = -1;  ///< Of the token between documents, if there is one.
  std::string end_token;
  int64_t start_id = -1;  ///< Of the token that the tokenizer puts first, if it does.
  std::string start_token;

  /// Whether this text is one of its tokens.
  [[nodiscard]] bool has(const std::string& text) const;

  /// A vocabulary of these characters, an end token, and U+FFFD for any other character.
  static Vocabulary of_characters(std::set<std::string> characters);
  /// The 256 bytes and an end token.
  static Vocabulary of_bytes();
  /// Reads a tokenizer.json. The end token is the one in the tokenizer_config.json, if there is one, or else a usual
  /// one.
  static Vocabulary read(const fs::path& path, const std::optional<fs::path>& config);
  static Vocabulary read(io::ModelSource& source);
};

}  // namespace palmette::language

// The chat templates that can be given to a model by name.
#pragma once

#include "domains/language/tokenizer/vocabulary.h"

namespace palmette::language {

/// The texts that a chat template puts around the turns.
struct ChatFormat {
  std::string name;
  std::string opening;
  std::string before_role, after_role;
  std::string end;  ///< The token that closes a turn,
  std::string gap;  ///< and what follows it.
  std::vector<std::string> special_tokens;
  bool inline_roles = false;  ///< As in "User: Hello".
  std::string default_system;

  static const std::vector<ChatFormat>& all();
  static std::vector<std::string> names();
  /// Returns null for any other name.
  static const ChatFormat* named(const std::string& name);

  /// Returns this format for a model's tokens. If they lack its end token, their own stands in, since a frozen head
  /// could not learn to write a new one. With `starts`, it opens with their start token.
  [[nodiscard]] ChatFormat suited_to(const Vocabulary& vocabulary, bool starts = true) const;
  [[nodiscard]] std::string header(const std::string& role) const;
  /// A template for transformers that writes the same.
  [[nodiscard]] std::string jinja() const;
};

}  // namespace palmette::language

// Chat templates are Jinja programs, which are not run here. The known ones are recognised by their text.
#pragma once

#include "domains/language/chat/conversations.h"
#include "io/hub/model_source.h"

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
  std::vector<std::string> hashes;  ///< The start of the SHA-256 of each published template that gives this format.

  static const std::vector<ChatFormat>& all();
  static std::vector<std::string> names();
  static const ChatFormat& named(const std::string& name);
  /// Returns a model's format, or nothing if it has no template. One that is not known is refused, with the remedy
  /// after the reason.
  static std::optional<ChatFormat> of(io::ModelSource& source, std::string_view remedy);

  [[nodiscard]] ChatFormat ending_with(const std::string& token) const;
  /// Returns this format with a model's start token in front, unless it opens with that already.
  [[nodiscard]] ChatFormat starting_with(const std::string& token) const;

  /// All that comes before the first turn.
  [[nodiscard]] std::string start(const Turn& first) const;
  [[nodiscard]] std::string header(const std::string& role) const;
  /// What follows the header, up to and with the end token.
  [[nodiscard]] std::string body(const Turn& turn) const;
  /// A template for transformers that writes the same.
  [[nodiscard]] std::string jinja() const;
};

}  // namespace palmette::language

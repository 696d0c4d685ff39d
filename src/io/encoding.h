#pragma once

#include <string>
#include <string_view>

namespace palmette::io {

/// UTF-8 with LF line ends, from UTF-8, UTF-16 or UTF-32, with or without a byte order mark and with any line ends.
/// `origin` names the source in errors. If `partial`, the bytes may stop inside a character.
std::string decode_text(std::string bytes, const std::string& origin, bool partial = false);

/// The length of the longest prefix that is valid UTF-8.
size_t valid_utf8_prefix(std::string_view text);

/// The length of the character that starts with this byte, in valid UTF-8.
inline size_t utf8_length(char lead) {
  const auto byte = static_cast<unsigned char>(lead);
  return size_t{1} + (byte >= 0xC0 ? 1 : 0) + (byte >= 0xE0 ? 1 : 0) + (byte >= 0xF0 ? 1 : 0);
}

void append_utf8(std::string& text, char32_t character);

}  // namespace palmette::io

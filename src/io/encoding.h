#pragma once

#include <string>
#include <string_view>

namespace palmette::io {

/// UTF-8 with LF line ends, from UTF-8, UTF-16 or UTF-32, with or without a byte order mark and with any line ends.
/// `origin` names the source in errors. If `partial`, the bytes may stop inside a character.
std::string decode_text(std::string bytes, const std::string& origin, bool partial = false);

/// decode_text for a file that arrives in pieces.
class LineDecoder {
 public:
  explicit LineDecoder(std::string origin) : origin_(std::move(origin)) {}

  /// The lines that these bytes complete; after the `last` bytes, all that is left.
  std::string decode(std::string_view bytes, bool last);

  /// The number of the first line that decode last returned.
  [[nodiscard]] size_t first_line() const { return first_line_; }
  [[nodiscard]] size_t pending_bytes() const { return pending_.size(); }

 private:
  std::string origin_;
  std::string head_;  // The file's first bytes, which tell its encoding.
  std::string pending_;
  size_t first_line_ = 1;
  size_t next_line_ = 1;
};

/// The length of the longest prefix that is valid UTF-8.
size_t valid_utf8_prefix(std::string_view text);

/// The length of the character that starts with this byte, in valid UTF-8.
inline size_t utf8_length(char lead) {
  const auto byte = static_cast<unsigned char>(lead);
  return size_t{1} + (byte >= 0xC0 ? 1 : 0) + (byte >= 0xE0 ? 1 : 0) + (byte >= 0xF0 ? 1 : 0);
}

void append_utf8(std::string& text, char32_t character);

}  // namespace palmette::io

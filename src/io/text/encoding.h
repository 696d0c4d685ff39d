#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "io/reading.h"

namespace palmette::io {

/// Turns bytes into UTF-8 with LF line ends. They are UTF-8, unless a byte order mark or else the user says otherwise.
class TextDecoder {
 public:
  /// `origin` names the source in errors. Without `reading`, the user has no way to name an encoding.
  explicit TextDecoder(std::string origin, const Reading* reading = nullptr);
  TextDecoder(const TextDecoder&) = delete;
  TextDecoder& operator=(const TextDecoder&) = delete;
  ~TextDecoder();

  /// Appends the characters that these bytes complete.
  void decode(std::string_view bytes, bool last, std::string& text);

 private:
  struct Converter;

  std::string_view open(std::string_view bytes);
  /// Makes the line ends from `start` on LF, and counts them.
  void unify_line_ends(std::string& text, size_t start);
  [[noreturn]] void refuse_bytes(bool truncated) const;

  std::string origin_;
  const Reading* reading_;
  std::unique_ptr<Converter> converter_;
  std::string encoding_;
  size_t line_ = 1;
  bool after_return_ = false;
};

/// Decodes a whole file, such as a config, to UTF-8 with LF line ends.
std::string decode_text(std::string_view bytes, const std::string& origin);

bool has_byte_order_mark(std::string_view bytes);

/// The length of the longest prefix that is valid UTF-8.
size_t valid_utf8_prefix(std::string_view text);

/// The length of the character that starts with this byte, in valid UTF-8.
inline size_t utf8_length(char lead) {
  const auto byte = static_cast<unsigned char>(lead);
  return size_t{1} + (byte >= 0xC0 ? 1 : 0) + (byte >= 0xE0 ? 1 : 0) + (byte >= 0xF0 ? 1 : 0);
}

/// The text in a form that is the same for any letter case.
std::string folded(std::string_view text);

void append_utf8(std::string& text, char32_t character);

}  // namespace palmette::io

#include "io/encoding.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/require.h"

namespace palmette::io {
namespace {

using namespace std::string_view_literals;

struct Encoding {
  std::string_view mark;
  size_t unit;
  bool big_endian;
};

constexpr std::array kMarked = {Encoding{"\xFF\xFE\0\0"sv, 4, false}, Encoding{"\0\0\xFE\xFF"sv, 4, true},
                                Encoding{"\xFF\xFE"sv, 2, false}, Encoding{"\xFE\xFF"sv, 2, true}};
constexpr size_t kHeadBytes = 4096;
constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";

Encoding detect(std::string_view bytes) {
  for (const Encoding& encoding : kMarked) {
    if (bytes.starts_with(encoding.mark)) return encoding;
  }
  // Without a mark, UTF-16 shows itself by the zero high bytes of spaces and Latin letters.
  const std::string_view head = bytes.substr(0, kHeadBytes);
  std::array<size_t, 2> zeros{};
  for (size_t i = 0; i < head.size(); ++i) zeros[i % 2] += head[i] == '\0' ? 1 : 0;
  const auto [fewer, more] = std::ranges::minmax(zeros);
  return {.unit = more * 20 > head.size() && more > 8 * fewer ? 2U : 1U, .big_endian = zeros[0] > zeros[1]};
}

struct Origin {
  const std::string& name;
  size_t first_line;

  [[nodiscard]] std::string at(std::string_view text, size_t offset) const {
    return fmt::format("{}, line {}", name, first_line + std::ranges::count(text.substr(0, offset), '\n'));
  }
};

std::string from_wide(std::string_view bytes, const Encoding& encoding, const Origin& origin, bool partial) {
  const auto take = [&] {
    char32_t value = 0;
    for (size_t i = 0; i < encoding.unit; ++i) {
      value = value << 8 | static_cast<unsigned char>(bytes[encoding.big_endian ? i : encoding.unit - 1 - i]);
    }
    bytes.remove_prefix(encoding.unit);
    return value;
  };
  std::string text;
  while (bytes.size() >= encoding.unit * (partial ? 2 : 1)) {
    char32_t character = take();
    if (encoding.unit == 2 && character >> 10 == 0x36 && bytes.size() >= 2) {
      const char32_t low = take();
      if (low >> 10 == 0x37) character = 0x10000 + ((character & 0x3FF) << 10 | (low & 0x3FF));
    }
    if (character > 0x10FFFF || character >> 11 == 0x1B) {
      refuse("{}: not valid UTF-{}", origin.at(text, text.size()), 8 * encoding.unit);
    }
    append_utf8(text, character);
  }
  require(partial || bytes.empty(), "{} ends in the middle of a UTF-{} character", origin.name, 8 * encoding.unit);
  return text;
}

void unify_line_ends(std::string& text) {
  size_t size = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool carriage_return = text[i] == '\r';
    text[size++] = carriage_return ? '\n' : text[i];
    if (carriage_return && text[i + 1] == '\n') ++i;
  }
  text.resize(size);
}

std::string decode_as(std::string bytes, const Encoding& encoding, const Origin& origin, bool partial) {
  const bool opening = origin.first_line == 1;
  if (encoding.unit > 1) {
    bytes = from_wide(std::string_view(bytes).substr(opening ? encoding.mark.size() : 0), encoding, origin, partial);
  } else if (opening && bytes.starts_with(kUtf8Mark)) {
    bytes.erase(0, kUtf8Mark.size());
  }
  unify_line_ends(bytes);
  if (const size_t zero = bytes.find('\0'); zero != std::string::npos) {
    refuse("{}: a zero byte. This is a binary file, not text.", origin.at(bytes, zero));
  }
  const size_t valid = valid_utf8_prefix(bytes);
  if (bytes.size() - valid > (partial ? 3 : 0)) {
    refuse(
        "{}: the byte 0x{:02X} is not UTF-8, and could be any of several older encodings such as "
        "Windows-1252. Save the file as UTF-8.",
        origin.at(bytes, valid), static_cast<unsigned char>(bytes[valid]));
  }
  bytes.resize(valid);
  return bytes;
}

/// The length of the whole lines. A carriage return at the very end may yet be followed by a line feed.
size_t whole_lines(std::string_view bytes, const Encoding& encoding) {
  const size_t unit = encoding.unit, size = bytes.size() / unit * unit;
  for (size_t end = size; end > 0; end -= unit) {
    const std::string_view code = bytes.substr(end - unit, unit);
    const char low = encoding.big_endian ? code.back() : code.front();
    if ((low == '\n' || (low == '\r' && end < size)) && std::cmp_equal(std::ranges::count(code, '\0'), unit - 1))
      return end;
  }
  return 0;
}

}  // namespace

void append_utf8(std::string& text, char32_t character) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(static_cast<int32_t>(character), bytes.data()));
}

size_t valid_utf8_prefix(std::string_view text) {
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
  int64_t offset = 0;
  while (offset < std::ssize(text)) {
    int32_t character = 0;
    const int64_t length =
        bytes[offset] < 0x80 ? 1 : utf8proc_iterate(bytes + offset, std::ssize(text) - offset, &character);
    if (length < 0) break;
    offset += length;
  }
  return offset;
}

std::string decode_text(std::string bytes, const std::string& origin, bool partial) {
  const Encoding encoding = detect(bytes);
  return decode_as(std::move(bytes), encoding, {origin, 1}, partial);
}

std::string LineDecoder::decode(std::string_view bytes, bool last) {
  if (head_.empty()) head_ = bytes.substr(0, kHeadBytes);
  const Encoding encoding = detect(head_);
  pending_ += bytes;
  const size_t size = last ? pending_.size() : whole_lines(pending_, encoding);
  first_line_ = next_line_;
  if (size == 0) return "";
  std::string text = decode_as(pending_.substr(0, size), encoding, {origin_, first_line_}, false);
  pending_.erase(0, size);
  next_line_ += std::ranges::count(text, '\n');
  return text;
}

}  // namespace palmette::io

#include "domains/language/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "core/require.h"
#include "domains/language/jinja/limits.h"

namespace palmette::jinja {
namespace {

bool continues(char byte) { return (byte & 0xC0) == 0x80; }

std::string_view character_at_side(std::string_view text, Sides side) {
  size_t length = 1;
  while (length < text.size() && continues(side == kLeft ? text[length] : text[text.size() - length])) ++length;
  return text.substr(side == kLeft ? 0 : text.size() - length, length);
}

void drop(std::string_view& text, Sides side, size_t bytes) {
  side == kLeft ? text.remove_prefix(bytes) : text.remove_suffix(bytes);
}

/// The bytes up to the nearest separator, from one side.
size_t piece_length(std::string_view text, std::optional<std::string_view> separator, Sides side) {
  if (separator && side == kLeft) return std::min(find_text(text, *separator), text.size());
  std::string_view rest = text;
  while (!rest.empty() &&
         !(separator ? rest.ends_with(*separator) : is_white_space(code_of(character_at_side(rest, side))))) {
    Budget::spend(separator.value_or("").size() + 4);
    drop(rest, side, character_at_side(rest, side).size());
  }
  return text.size() - rest.size();
}

}  // namespace

std::vector<std::string_view> characters_of(std::string_view text) {
  Budget::spend(text.size() * sizeof(std::string_view));
  std::vector<std::string_view> all;
  for (; !text.empty(); text.remove_prefix(all.back().size())) all.push_back(character_at_side(text, kLeft));
  return all;
}

int64_t count_characters(std::string_view text) {
  Budget::spend(text.size() / 4);
  return std::ssize(text) - std::ranges::count_if(text, continues);
}

int32_t code_of(std::string_view character) {
  int32_t code = 0;
  utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(character.data()), std::ssize(character), &code);
  return std::max(code, 0);
}

std::string character_of(int32_t code) {
  require(utf8proc_codepoint_valid(code), "{:#x} is no character", code);
  std::array<utf8proc_uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data())};
}

bool is_white_space(int32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= 0x1F) || code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

std::string_view stripped(std::string_view text, Sides sides, std::optional<std::string_view> characters) {
  for (const Sides side : {kLeft, kRight}) {
    while ((sides & side) != 0 && !text.empty()) {
      const std::string_view character = character_at_side(text, side);
      if (!(characters ? find_text(*characters, character) != std::string::npos : is_white_space(code_of(character))))
        break;
      Budget::spend(8);
      drop(text, side, character.size());
    }
  }
  return text;
}

std::vector<std::string> split_text(std::string_view text, std::optional<std::string_view> separator, int64_t most,
                                    Sides from) {
  require(separator != "", "it splits a text at an empty separator");
  std::vector<std::string> pieces;
  for (;; --most) {
    if (!separator) text = stripped(text, from);
    if (!separator && text.empty()) break;
    const size_t length = most == 0 ? text.size() : piece_length(text, separator, from);
    Budget::require_size(pieces.size() * sizeof(std::string));
    pieces.emplace_back(text.substr(from == kLeft ? 0 : text.size() - length, length));
    if (length == text.size()) break;
    drop(text, from, length + separator.value_or("").size());
  }
  if (from == kRight) std::ranges::reverse(pieces);
  return pieces;
}

std::vector<std::string> split_lines(std::string_view text, bool keeps_ends) {
  Budget::spend(4 * text.size());
  std::vector<std::string> lines;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of("\r\n"), text.size());
    const size_t next = std::min(end + (text.substr(end).starts_with("\r\n") ? 2 : 1), text.size());
    Budget::require_size(lines.size() * sizeof(std::string));
    lines.emplace_back(text.substr(0, keeps_ends ? next : end));
    text.remove_prefix(next);
  }
  return lines;
}

size_t find_text(std::string_view text, std::string_view part, size_t from) {
  const auto* found =
      static_cast<const char*>(::memmem(text.data() + from, text.size() - from, part.data(), part.size()));
  const size_t place = found != nullptr ? found - text.data() : std::string::npos;
  Budget::spend(std::min(place, text.size()) - from + part.size());
  return place;
}

std::string in_case(std::string_view text, Case wanted) {
  std::string changed;
  bool after_letter = false;
  for (const std::string_view character : characters_of(text)) {
    const int32_t code = code_of(character);
    const bool opens = wanted == Case::kTitle ? !after_letter : wanted == Case::kCapitalized && changed.empty();
    changed += character_of(wanted == Case::kUpper || opens ? utf8proc_toupper(code) : utf8proc_tolower(code));
    after_letter = utf8proc_toupper(code) != utf8proc_tolower(code);
  }
  return changed;
}

std::string escaped(std::string_view text) {
  constexpr std::string_view kMarks = "&<>'\"";
  constexpr std::array kEntities = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  std::string safe;
  for (const char c : text) kMarks.find(c) == std::string::npos ? safe += c : safe += kEntities.at(kMarks.find(c));
  return safe;
}

}  // namespace palmette::jinja

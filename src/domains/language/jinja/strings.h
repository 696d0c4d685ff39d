// Python's operations on texts, for valid UTF-8.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace palmette::jinja {

std::vector<std::string_view> characters_of(std::string_view text);
int64_t count_characters(std::string_view text);
int32_t code_of(std::string_view character);
std::string character_of(int32_t code);
bool is_white_space(int32_t code);

enum Sides : uint8_t { kLeft = 1, kRight = 2, kBothSides = 3 };
/// Without these characters, or else without white space, at its ends.
std::string_view stripped(std::string_view text, Sides sides = kBothSides,
                          std::optional<std::string_view> characters = {});
/// Splits at most `most` times, unless that is negative. Without a separator, it splits at runs of white space.
std::vector<std::string> split_text(std::string_view text, std::optional<std::string_view> separator, int64_t most,
                                    Sides from = kLeft);
std::vector<std::string> split_lines(std::string_view text, bool keeps_ends = false);
/// The first place of `part` from `from` on, in linear time.
size_t find_text(std::string_view text, std::string_view part, size_t from = 0);

enum class Case : uint8_t { kLower, kUpper, kCapitalized, kTitle };
std::string in_case(std::string_view text, Case wanted);
/// With HTML's entities for & < > ' and ".
std::string escaped(std::string_view text);

}  // namespace palmette::jinja

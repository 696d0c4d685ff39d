// Helpers for strings, and for the wording of messages.
#pragma once

#include <charconv>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace palmette {

/// The known name at the least edit distance, ignoring case. Empty if none is known.
std::string nearest(std::string_view name, const std::vector<std::string>& known);

/// " Did you mean 'NAME'?" if a known name is near enough for this one to be a slip, and otherwise `instead`.
std::string suggestion(std::string_view name, const std::vector<std::string>& known, std::string_view instead = "");

/// Returns a count with its noun, such as "1 row" or "2 rows".
std::string counted(size_t count, std::string_view noun);

std::string lower_case(std::string_view text);

/// The text without leading and trailing ASCII white space.
inline std::string_view trimmed(std::string_view text) {
  const auto is_space = [](char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; };
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  return text;
}

/// Parses a number, and returns nothing unless all of the text is one.
template <class Number>
std::optional<Number> parsed_as(std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

/// Returns the text with every `from`, which must not be empty, replaced by `to`.
std::string replaced(std::string_view text, std::string_view from, std::string_view to);

/// The variable's value, or empty.
inline std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

/// A size in kB, MB or GB.
std::string size_text(int64_t bytes);
/// The bytes of a size such as "90MB", or nothing for an empty text. An error calls it by its `name`.
std::optional<int64_t> parsed_size(const std::string& text, std::string_view name);

}  // namespace palmette

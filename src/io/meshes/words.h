#pragma once

#include <algorithm>
#include <cmath>

#include "core/require.h"
#include "core/text.h"

namespace palmette::io {

/// Reads a text by the words that white space parts. A refusal names the line.
class Words {
 public:
  explicit Words(std::string_view text) : text_(text) {}

  /// The next word, which is empty at the end.
  std::string_view next() {
    const size_t start = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size());
    at_ = std::min(text_.find_first_of(" \t\r\n", start), text_.size());
    return text_.substr(start, at_ - start);
  }

  std::string_view rest_of_line() {
    const size_t start = std::exchange(at_, std::min(text_.find_first_of("\r\n", at_), text_.size()));
    return trimmed(text_.substr(start, at_ - start));
  }

  template <class Number>
  Number number() {
    const std::string_view word = next();
    const std::optional<Number> value = parsed_as<Number>(word.substr(word.starts_with('+') ? 1 : 0));
    if (!value || !std::isfinite(*value)) fail("a number", word);
    return *value;
  }

  /// A number of items that follow.
  int64_t count() { return checked_count(number<int64_t>()); }

  [[nodiscard]] int64_t checked_count(int64_t value) const {
    if (value < 0 || std::cmp_greater(value, text_.size() - at_))
      fail("a count that the file can hold", fmt::to_string(value));
    return value;
  }

  /// The next bytes, as they are.
  std::string_view bytes(size_t size) {
    if (size > text_.size() - at_) fail("more data", "");
    at_ += size;
    return text_.substr(at_ - size, size);
  }

  void expect(std::string_view wanted) {
    if (const std::string_view word = next(); lower_case(word) != lower_case(wanted)) fail(wanted, word);
  }

  [[noreturn]] void fail(std::string_view wanted, std::string_view found) const {
    const std::string_view read = text_.substr(0, at_);
    require(read.find('\0') == std::string_view::npos, "byte {}: expected {}", at_, wanted);
    refuse("line {}: expected {} and found {}", 1 + std::ranges::count(read, '\n'), wanted,
           found.empty() ? "the end" : fmt::format("'{:.40}'", found));
  }

 private:
  std::string_view text_;
  size_t at_ = 0;
};

}  // namespace palmette::io

// Values as text, exactly as Python writes them.
#pragma once

#include "domains/language/jinja/value.h"

namespace palmette::jinja {

/// Python's str.
std::string printed(const Value& value);

/// The arguments of Python's json.dumps.
struct JsonStyle {
  bool ascii = false, sorted = false;
  std::optional<std::string> indent;
  std::string after_item = ", ", after_key = ": ";
};

std::string json_of(const Value& value, const JsonStyle& style = {});

/// Python's `pattern % values` for %s, %r, %d, %f and %%.
std::string percent_format(std::string_view pattern, const Values& values);
/// Python's str.format for {}, {0} and {name}.
std::string brace_format(std::string_view pattern, const Arguments& arguments);

}  // namespace palmette::jinja

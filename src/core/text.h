#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace palmette {

/// The known name at the least edit distance, ignoring case. Empty if none is known.
std::string nearest(std::string_view name, const std::vector<std::string>& known);

std::string lower_case(std::string_view text);

/// The text without leading and trailing ASCII white space.
std::string_view trimmed(std::string_view text);

/// With every `from`, which is not empty, as `to`.
std::string replaced(std::string_view text, std::string_view from, std::string_view to);

/// The variable's value, or empty.
std::string environment(const char* name);

}  // namespace palmette

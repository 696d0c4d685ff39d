#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "palmette/core/error.h"

namespace palmette::io {

struct MissingColumn : InputError {
  using InputError::InputError;
};

/// The cells of one column of a table, less the empty ones. The separator is a comma, semicolon, tab or bar, and the
/// usual one if the header does not show which. Title rows may come before the header. The column is the one called
/// `name` in any letter case, or else, if `name` is empty, the one called "text" or the only one. If `partial`, the
/// last row may be cut off, and is dropped.
std::vector<std::string> read_column(std::string_view text, char usual_separator, const std::string& name,
                                     const std::string& origin, bool partial);

}  // namespace palmette::io

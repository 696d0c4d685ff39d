#pragma once

#include <string>
#include <string_view>

#include "core/file.h"

namespace palmette::io {

/// In lower-case hexadecimal.
std::string sha256(std::string_view bytes);
std::string sha256(const File& file);

}  // namespace palmette::io

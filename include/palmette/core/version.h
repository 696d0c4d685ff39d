#pragma once

namespace palmette {

/// The library's version, as "major.minor.patch".
const char* version();

}  // namespace palmette

// Options as the records of runs hold them.
#pragma once

#include "core/registry.h"
#include "io/json.h"

namespace palmette::jobs {

/// All the values of some methods or sections, by "prefix.key".
io::Json values_of(const std::vector<Options>& sections);

/// The same as settings.
Settings as_settings(const io::Json& values);

}  // namespace palmette::jobs

// What `compress` says of its result, from its record.
#pragma once

#include "core/file.h"
#include "io/json.h"

namespace palmette::language {

/// Where the report of an output is: in its folder, or beside a GGUF file.
fs::path report_path(const fs::path& output);

std::string compress_report(const io::Json& record);
std::string compress_summary(const io::Json& record, const fs::path& output);

}  // namespace palmette::language

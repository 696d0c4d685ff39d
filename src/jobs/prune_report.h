#pragma once

#include <string>

#include "io/json.h"

namespace palmette::jobs {

/// Which windows the perplexities in a palmette.json were measured on, as a phrase.
std::string scored_text(const io::Json& record);

/// The method in a palmette.json, with its allocation and recovery, as a phrase.
std::string method_text(const io::Json& record);

/// report.html for a palmette.json.
std::string prune_report(const io::Json& record);

}  // namespace palmette::jobs

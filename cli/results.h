// What each verb prints on standard output: a table, or one JSON object.
#pragma once

#include <filesystem>
#include <string>

#include "palmette/jobs/evaluate.h"
#include "palmette/jobs/pack.h"
#include "palmette/jobs/prune.h"

namespace palmette::cli {

std::string format_pruning(const PruneResult& result, const std::filesystem::path& output, bool json);
std::string format_evaluation(const EvaluateResult& result, bool json);
std::string format_choices(const ChoiceResult& result, bool json);
std::string format_packing(const PackResult& result, const std::filesystem::path& output, bool json);
/// Every method if `name` is empty; else that one, with its options.
std::string format_methods(const std::string& name, bool json);

}  // namespace palmette::cli

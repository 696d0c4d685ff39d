// The recipes of the tasks other than language models. docs/benchmarks.md has the measurements behind them.
#pragma once

#include "palmette/core/methods.h"

namespace palmette::jobs {

std::string usual_solver(const Settings& config, const std::string& kind);
Settings solver_recipe(const Settings& config, const std::string& kind, const std::string& optimizer);

}  // namespace palmette::jobs

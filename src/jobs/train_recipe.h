// What `train` takes for the keys that a config leaves out. docs/benchmarks.md has the ablations behind them.
#pragma once

#include "palmette/core/methods.h"

namespace palmette::jobs {

std::string usual_optimizer(const Settings& config);

/// Defaults for [optimizer] and [train], which come before the declared ones.
Settings recipe(const Settings& config, const std::string& optimizer);

}  // namespace palmette::jobs

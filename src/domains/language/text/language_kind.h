// What the kinds of task that train a decoder have in common.
#pragma once

#include "train/task/task_kinds.h"

namespace palmette::language {

/// A kind with a language model's traits, default optimizer and rates, and with steppers for a cut model.
training::DomainTaskKind language_kind(std::string name, std::string summary);

/// Returns a language model's default rates. docs/benchmarks/ has the ablations behind them.
Settings language_recipe(const Settings& config, const std::string& optimizer);

}  // namespace palmette::language

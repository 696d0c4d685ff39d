// What the kinds of task that fit a network to a field have in common.
#pragma once

#include "train/config/network_recipe.h"
#include "train/task/flat_task.h"

namespace palmette::pde {

/// A kind with the tables of a domain and its constants, and with the error and the unknowns as its metrics.
training::DomainTaskKind field_kind(std::string name, std::string summary);

/// The keys of [task] that hold such tables.
std::vector<std::string> field_tables();

/// Adds the usual rates of a network, and the budget that suits the method.
void add_field_defaults(training::FlatRecipe& recipe, const Settings& config);

}  // namespace palmette::pde

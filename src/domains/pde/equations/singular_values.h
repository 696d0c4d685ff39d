#pragma once

#include "domains/pde/equations/solution.h"

namespace palmette::pde {

/// Describes a condition that gives a value or a flux where the equation can take none, as on the axis of a cylinder,
/// unless the solution has that of its own accord. Otherwise it returns an empty text.
std::string unreachable_condition(const FieldProblem& problem, const Solution& solution, double accuracy);

}  // namespace palmette::pde

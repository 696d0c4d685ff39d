#pragma once

#include "domains/pde/equations/solution.h"

namespace palmette::pde {

/// Describes a condition that gives a value where the equation can take none, as on the axis of a cylinder, unless the
/// solution has that value of its own accord. Otherwise it returns an empty text.
std::string unreachable_value(const FieldProblem& problem, const Solution& solution, double accuracy);

}  // namespace palmette::pde

// Problems with more conditions than their equations take.
#pragma once

#include "domains/pde/equations/solution.h"

namespace palmette::pde {

/// Says so if the conditions are too many, and the solution meets them only by a jump. Otherwise it returns an empty
/// text.
std::string contradicting_conditions(const FieldProblem& problem, const Solution& solution, double accuracy);

}  // namespace palmette::pde

#pragma once

#include "domains/pde/equations/solution.h"

namespace palmette::pde {

/// Describes how a nonlinear problem also allows a solution that is more likely to be meant than this one. It returns
/// an empty text if it finds none.
std::string likelier_solution(const FieldProblem& problem, const Solution& solution);

}  // namespace palmette::pde

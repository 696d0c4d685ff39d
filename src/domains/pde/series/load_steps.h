// Choosing among the solutions of a steady nonlinear problem.
#pragma once

#include "domains/pde/series/series_equations.h"

namespace palmette::pde {

/// Returns the solution that is reached when the sources and boundary values are raised gradually, as a real load is.
/// With the first guess u0, it follows F(u) = (1 - s) F(u0) from s = 0 to 1, in steps within which Newton's method
/// contracts. It returns nothing if that path turns back, or is too long. It adds its multiplications to `work`.
std::optional<Series> by_load_steps(const FieldProblem& problem, const SeriesBasis& basis, const Scales& scales,
                                    double& work);

}  // namespace palmette::pde

// How much measurements count, by their noise.
#pragma once

#include "domains/pde/equations/solution.h"

namespace palmette::pde {

/// Estimates the noise of values at points [coordinates, count], without any model of them: it is the least error with
/// which a series of any degree foretells a value that it has not seen. It is 0 if they are too few.
double estimated_noise(const Space& space, const at::Tensor& points, const at::Tensor& values);

/// Describes measurements that the solution misses by far more than their noise, and by more than `accuracy` of their
/// spread. Otherwise it returns an empty text.
std::string contradicting_measurements(const FieldProblem& problem, const Solution& solution, double accuracy);

/// Returns the fields that are to be found from measurements of others, since they have no equation of their own.
std::vector<int64_t> coefficient_fields(const FieldProblem& problem);

}  // namespace palmette::pde

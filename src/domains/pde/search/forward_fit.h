// Fitting unknowns to measurements by solving the problem for given values of them, again and again.
#pragma once

#include "domains/pde/search/attempts.h"

namespace palmette::pde {

/// Makes that attempt, or null unless the problem has unknowns and measurements, and would be determined if the
/// unknowns were given. If `fields` has a solution already, the fit starts from its unknowns.
std::unique_ptr<Attempt> make_forward_fit(std::shared_ptr<FittedFields> fields, const TaskSetup& setup,
                                          const training::TrainPlan& plan, double work);

}  // namespace palmette::pde

// Fitting unknowns to measurements by solving the problem for given values of them, again and again.
#pragma once

#include "domains/pde/search/attempts.h"

namespace palmette::pde {

/// The doubt about a fit that has not come to the end of its restarts.
constexpr const char* kUntriedValues = "the budget ended before the search for other values that do";

/// Makes that attempt, or null unless the problem has unknowns and measurements, and would be determined if the
/// unknowns were given. If `fields` has a solution already, the fit starts from its unknowns.
std::unique_ptr<Attempt> make_forward_fit(std::shared_ptr<FittedFields> fields, const TaskSetup& setup, double work);

/// Returns the estimate of a network that has fitted unknowns, with what such a fit from its values adds: their
/// distance from that fit, its error bars, and any rival.
ErrorEstimate checked_by_forward_fit(const FittedFields& network, const TaskSetup& setup, ErrorEstimate found,
                                     const std::function<void()>& heartbeat);

}  // namespace palmette::pde

// The ways in which a solution can be far off although its residuals are small wherever they were looked at.
#pragma once

#include "domains/pde/equations/solution.h"

namespace palmette::pde {

/// Whether, within a window of time, the solution passes a narrow band of its own values or a peak that several fields
/// make between them, without points across it at which the term was `read` and holds. That may be in an equation or in
/// any condition.
bool skips_a_peak(const FieldProblem& problem, const Solution& solution, const Geometry& window,
                  std::span<const Collocation::Site> read);

/// Whether a denominator changes its sign between points of a site, and the residual is unbounded there. Beyond such a
/// pole lies another branch, as c < -K is of c / (K + c), on which the equation may hold at every point that is read.
/// A rough solution that nears a pole counts too, since the true one may end there.
bool crosses_a_pole(const Solution& solution, const Collocation::Site& site);

/// The rate at which a small change of the state would grow at each point, by the reactions alone.
at::Tensor growth_rates(const FieldProblem& problem, const Solution& solution, const PointSet& set);

/// The logarithm of the factor by which a small change would grow while fields rest between two times. It is the
/// largest integral of the growth rate of their reactions. Least squares drops a change that grows by more than its
/// basis can follow, and the solution then stays on an unstable state.
double growth_at_rest(const FieldProblem& problem, const Solution& solution, double from, double to, int64_t samples);

/// The relative error that comes from the slender parts of a region. A flux through their sides acts as a source in
/// their small volume, and their residuals are few among all.
double leak_of_slender_parts(const FieldProblem& problem, const Solution& solution);

/// For several steady fields in a long box, the share of the loads that their residuals take up. Least squares lets a
/// beam shed its load in that way, and the estimate, which is by least squares too, would not see it.
double unbalanced_load(const FieldProblem& problem, const Solution& solution, const Solution& zero);

/// Unknowns that multiply every term of an equation fit any measurements by all being 0, which leaves 0 = 0. Returns
/// the name of one that has, or an empty text. `guessed` has the unknowns at their first guesses.
std::string vanished_unknown(const FieldProblem& problem, const Solution& solution, const Solution& guessed);

}  // namespace palmette::pde

// How far a solution is from the true one, without knowing that.
#pragma once

#include "domains/pde/series/series.h"

namespace palmette::pde {

struct ErrorEstimate {
  double error = 0;                ///< Relative, in the L2 norm, of the field or unknown for which that is largest.
  double noise = 0;                ///< The part of it that comes from the scatter of the measurements.
  std::string worst;               ///< The field or unknown with the largest error.
  std::string term;                ///< The equation or condition with the largest residual.
  std::vector<double> error_bars;  ///< One standard deviation for each unknown.
  std::vector<double> rival;       ///< Other values of the unknowns that fit the measurements as well, if any.
  bool determined = true;          ///< False if the rival is as likely to be meant, or if `worst` can change freely.
  std::string doubt;               ///< Why other values of the unknowns may fit as well, although none were found.

  /// An undetermined solution is nowhere near any particular one.
  [[nodiscard]] double reported() const { return determined ? error : std::max(error, 1.0); }
  /// The first-order error repeats the noise that the solution has not fitted, so that is at most about 0.7 of all.
  [[nodiscard]] bool is_from_noise() const { return noise > 0.55 * error; }
};

/// The error e of a solution u with the residuals r obeys L e = -r, where L is the problem linearised at u. This solves
/// that with a series, a window of time after another where it can, so that errors grow as they do in the true problem.
/// What the series leaves of r is solved for again with random signs, as in the wild bootstrap, and adds its spread.
/// So do the mean of that rest, and any residual that only far more points show.
ErrorEstimate estimate_error(const FieldProblem& problem, const Solution& solution,
                             const std::function<void()>& heartbeat);

/// Returns the estimate, marked if the problem leaves something free.
ErrorEstimate unless_undetermined(const FieldProblem& problem, const Solution& solution, ErrorEstimate found);

/// Returns the field or unknown that the problem, linearised at this solution, leaves free, or an empty name.
/// Unless `is_solved`, the solution's residuals mean nothing.
std::string undetermined_in(const FieldProblem& problem, const Solution& solution, bool is_solved);

}  // namespace palmette::pde

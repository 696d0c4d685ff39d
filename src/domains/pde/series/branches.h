// Choosing among the solutions of a steady nonlinear problem. From far off, Newton's method may end on any of them,
// such as a column that leans against its load, or a boundary layer that flows backwards.
#pragma once

#include "domains/pde/series/series_equations.h"

namespace palmette::pde {

/// Other ways to the solutions on one basis.
class Branches {
 public:
  /// `scales` are those of a fit that has been made.
  Branches(const FieldProblem& problem, const SeriesBasis& basis, Scales scales);

  /// Returns rough solutions, some of which may be the same:
  /// - that which is reached if the sources and boundary values are raised gradually, as a real load is;
  /// - that which is reached if the highest derivatives dominate at first, as at a low Reynolds number;
  /// - on a line with all its conditions at one end, that which is reached if the line grows from there;
  /// - if `found` is unstable, that towards which the first guess would move in time.
  [[nodiscard]] std::vector<Series> starts(const Series& found);

  /// Lower is better: a stable solution comes first, and then the one with the smallest derivatives.
  [[nodiscard]] std::pair<bool, double> rank(const Series& solution);

  double work = 0;  ///< Multiplications so far.

 private:
  /// A family of problems, from one that is easy at 0 to the real one at 1.
  struct Homotopy {
    std::function<at::Tensor(const Series&, double)> residuals;
    std::function<SeriesEquations::Adjustment(double)> adjustment = [](double) { return nullptr; };
  };

  /// Follows it in steps within which Newton's method contracts. It returns nothing if the path turns back, or is too
  /// long.
  [[nodiscard]] std::optional<Series> follow(const SeriesEquations& equations, Series start, const Homotopy& homotopy);
  [[nodiscard]] std::optional<Series> by_load_steps(const Series& start);
  [[nodiscard]] std::optional<Series> by_viscosity();
  [[nodiscard]] std::optional<Series> by_growth();
  [[nodiscard]] Series by_relaxation(int diffusion);
  [[nodiscard]] at::Tensor newton_step(const SeriesEquations& equations, const Series& series,
                                       const at::Tensor& residuals, const SeriesEquations::Adjustment& adjust = {});
  /// The sign of the second derivatives, if the problem is the steady state of one diffusing field. Otherwise 0.
  [[nodiscard]] int diffusion_of(const Series& solution) const;
  [[nodiscard]] bool is_unstable(const Series& solution);

  const FieldProblem& problem_;
  SeriesBasis basis_;
  Scales scales_;
  SeriesEquations equations_;
};

}  // namespace palmette::pde

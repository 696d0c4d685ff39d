// Least-squares collocation on a series: a problem's residuals in one box, and their linearisation by its weights.
#pragma once

#include "domains/pde/series/series.h"
#include "ops/dense/normal_equations.h"

namespace palmette::pde {

/// The Gauss-Newton system of a series' weights. Its rows are residuals times `row_weights`, by which each equation
/// counts as a share of the size of its terms.
class Linearized {
 public:
  /// `transposed` is [weights, rows] for weights in units of `sizes`. It is overwritten.
  Linearized(const at::Tensor& transposed, at::Tensor weights_of_rows, const at::Tensor& sizes);

  /// Raises the damping. Returns false if it is as high as is of use.
  [[nodiscard]] bool damp_more();
  /// Returns the changes [count, weights] that cancel most of the weighted residuals [count, rows].
  [[nodiscard]] at::Tensor steps(const at::Tensor& residuals) const;
  /// Returns what changes [count, weights] do to the weighted residuals.
  [[nodiscard]] at::Tensor times(const at::Tensor& changes) const;
  /// (J^T J)^-1 v, as far as the damping lets it be.
  [[nodiscard]] at::Tensor inverse_times(const at::Tensor& v) const;
  /// The multiplications that it took.
  [[nodiscard]] double work() const;

  at::Tensor row_weights;
  double noise = 0;  ///< The standard deviation of a measurement's weighted residual.

 private:
  at::Tensor units_, transposed_;  // The rows of transposed_ have about unit length, for weights in these units.
  ops::NormalEquations equations_;
  double damping_ = 0;
};

/// The most measurements of each field that a series is fitted to. Their rows are dense, so any further ones are left
/// out, which only widens an estimate of the error.
inline constexpr int64_t kMostMeasurements = 20'000;

/// A problem's equations, conditions and measurements, at points that suit a basis.
class SeriesEquations {
 public:
  /// Places the problem's points in the basis's box. With `before`, the box is a later window of time, whose state must
  /// start where that solution has it.
  SeriesEquations(const FieldProblem& problem, SeriesBasis basis, const Solution* before);

  [[nodiscard]] at::Tensor residuals(const Solution& solution) const;
  /// Changes, in place, the values of one slope of the equations.
  using Adjustment = std::function<void(const Term::Partial&, const at::Tensor&)>;
  [[nodiscard]] Linearized linearize(const Solution& solution, const Scales& scales,
                                     const Adjustment& adjust = {}) const;

  /// Looks at far more points, for a source or a boundary value so narrow that its own have missed it. Returns the mean
  /// size of what they missed, as a share of the terms; or 0.
  [[nodiscard]] double overlooked(const Solution& solution, const at::Tensor& row_weights) const;
  /// The largest mean of any term's weighted residuals, as a share of its size. Rounding and unresolved detail average
  /// out, so this is what conditions that contradict each other leave.
  [[nodiscard]] double bias(const at::Tensor& weighted) const;
  [[nodiscard]] const Collocation::Site& interior() const { return sites_[0]; }
  /// Returns how uncertain each weighted row is, from what a fit leaves of it. `noise` is that of a weighted
  /// measurement.
  [[nodiscard]] at::Tensor uncertainties(const at::Tensor& weighted, double noise) const;
  /// Numbers that decide the linearisation: the degrees, the lengths, the times, and a sample of the slopes.
  [[nodiscard]] at::Tensor signature(const Solution& solution) const;

  [[nodiscard]] int64_t first_condition_row() const { return first_rows_[1]; }
  /// The rows of the measurements follow all equations and conditions.
  [[nodiscard]] int64_t first_measured_row() const { return first_rows_[first_measured_]; }
  /// The last rows say that each coefficient field is smooth, as if its curvature had been measured to be 0.
  [[nodiscard]] int64_t first_prior_row() const { return first_rows_[first_measured_ + problem_.measured.size()]; }
  /// Returns what errors [count, weights] on the window before add to this window's residuals.
  [[nodiscard]] at::Tensor carried(const SeriesBasis& earlier, const at::Tensor& errors) const;
  /// The name of the equation or condition that has the most of these weighted residuals.
  [[nodiscard]] std::string worst_term(const at::Tensor& weighted) const;
  /// Returns evenly spread points of the box, enough to measure a series by.
  [[nodiscard]] PointSet even_points() const;

 private:
  /// Returns the standard deviation of each site's residuals, from the first site of measurements on; 0 where they are
  /// too few.
  [[nodiscard]] std::vector<double> deviations(const Solution& solution, const Scales& scales) const;
  /// Whether a site has points between each two breaks of its term.
  [[nodiscard]] bool sees_every_detail(const Collocation::Site& site) const;
  [[nodiscard]] double weight_of(size_t site) const;
  /// Whether a site is a boundary condition on derivatives.
  [[nodiscard]] bool is_a_flux(size_t site) const;
  /// A factor on each site's weight. In a thin box, it is diffusion across that over diffusion along it.
  [[nodiscard]] std::vector<double> gains_of_thinness(const Solution& solution, const Scales& scales) const;
  [[nodiscard]] Geometry box(Geometry::Spread spread) const;

  const FieldProblem& problem_;
  SeriesBasis basis_;
  bool has_seam_;
  size_t first_measured_;
  Equations::Sites sites_;
  std::vector<int64_t> first_rows_;
};

}  // namespace palmette::pde

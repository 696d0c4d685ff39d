// Least-squares collocation on splines. The cells fill the box, and a region's boundary may cut through them.
#pragma once

#include "domains/pde/splines/refinements.h"
#include "domains/pde/splines/spline_system.h"

namespace palmette::pde {

/// A problem's equations, conditions and measurements, at points that suit a mesh.
class SplineEquations {
 public:
  /// A Gauss-Newton system. Its rows are residuals times `weights`, and its columns are in units of the fields' sizes.
  struct Linear {
    std::optional<ops::FrontalLeastSquares> system;
    at::Tensor weights;
    at::Tensor offsets;  ///< The weighted residuals that the linearised problem has where every field is zero.
  };

  SplineEquations(const FieldProblem& problem, std::vector<Knots> axes);

  [[nodiscard]] at::Tensor residuals(const Solution& solution) const;
  [[nodiscard]] Linear linearize(const Solution& solution, const at::Tensor& sizes) const;
  /// The largest integral of any residual, as a share of that of its terms' sizes. What a mesh leaves unresolved
  /// averages out as it grows finer, and what a contradiction leaves does not.
  [[nodiscard]] double bias(const Solution& solution, const at::Tensor& sizes) const;

  /// The points of the equations along each axis,
  [[nodiscard]] const std::vector<std::vector<double>>& nodes() const { return nodes_; }
  /// and those of their grid that lie in the region.
  [[nodiscard]] const at::Tensor& inside() const { return sites_[0].set.points; }

 private:
  struct Site {
    TermPtr term;
    PointSet set;
    at::Tensor weights;  ///< Their squares add up to the term's weight in each cell.
    bool has_normals = false;
  };

  [[nodiscard]] Site on_grid(const TermPtr& term, std::vector<std::vector<double>> lines, double weight) const;
  [[nodiscard]] Site thinned(const TermPtr& term, const PointSet& set, double weight) const;
  /// Returns, for each slope of a site's term, how large its derivative is if the field changes by 1 from cell to cell.
  [[nodiscard]] std::vector<at::Tensor> steepness(const Site& site) const;

  const FieldProblem& problem_;
  std::vector<Knots> axes_;
  std::vector<std::vector<double>> nodes_;
  int per_cell_;
  std::vector<Site> sites_;
};

}  // namespace palmette::pde

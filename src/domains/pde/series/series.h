// Solutions that are sums of polynomials and waves.
#pragma once

#include "domains/pde/equations/solution.h"
#include "domains/pde/series/basis.h"

namespace palmette::pde {

/// A series for each field, on one box.
class Series final : public Solution {
 public:
  /// `weights` has each field's coefficients in turn, and then the unknowns.
  Series(SeriesBasis on, int64_t fields, at::Tensor values)
      : basis(std::move(on)), weights(std::move(values)), fields_(fields) {}

  /// Returns the least-squares fit to `values`, which gives [fields and unknowns, points].
  static Series nearest(const Space& space, const SeriesBasis& basis,
                        const std::function<at::Tensor(const PointSet&)>& values);
  /// Returns the problem's start, or else the fields at the means of their given values, and the unknowns at their
  /// first guesses.
  static Series first_guess(const FieldProblem& problem, const SeriesBasis& basis);

  [[nodiscard]] Values at(const std::set<Symbol>& fitted, const at::Tensor& points) const override;

  /// [fields, basis], as a view.
  [[nodiscard]] at::Tensor coefficients() const {
    return weights.narrow(0, 0, fields_ * basis.size()).view({fields_, -1});
  }
  /// Returns the same series at other degrees, without the products that those leave out.
  [[nodiscard]] Series at_degrees(const std::vector<SeriesBasis::Axis>& axes) const;
  /// Returns the series on a later window of time that keeps the values with which this one ends.
  [[nodiscard]] Series held(const std::vector<SeriesBasis::Axis>& axes) const;
  /// Returns the norm of the coefficients beyond this share of each axis's degree, in units of their fields' sizes.
  [[nodiscard]] std::vector<double> tails(double share, const Scales& scales) const;

  SeriesBasis basis;
  at::Tensor weights;

 private:
  /// Moves each coefficient to the index that `move` leaves, times the factor that it returns.
  [[nodiscard]] Series moved(const std::vector<SeriesBasis::Axis>& axes,
                             const std::function<double(SeriesBasis::Index&)>& move) const;

  int64_t fields_;
};

/// Series on consecutive windows of the last coordinate. A steady problem has one.
class SeriesWindows final : public Expansion {
 public:
  static constexpr const char* kTensor = "series";

  SeriesWindows() = default;
  /// Reads what `stored` gave, and refuses what does not fit the space and so many unknowns.
  SeriesWindows(const Space& space, int64_t unknowns, const at::Tensor& numbers);

  [[nodiscard]] Values at(const std::set<Symbol>& fitted, const at::Tensor& points) const override;
  /// The vector has, for each window, each axis's two ends and degree, and then the weights.
  [[nodiscard]] std::pair<std::string, at::Tensor> stored() const override;

  /// Whether its last window only holds the values that it had reached.
  [[nodiscard]] bool is_unfinished() const { return windows.back().basis.axes().back().degree == 0; }

  std::vector<Series> windows;
};

/// Returns the space's axes, with time cut down to a window if `end` is beyond `start`. The degree in time is given,
/// and the others are alike, and as high as so many products allow.
std::vector<SeriesBasis::Axis> even_axes(const Space& space, int64_t products, int64_t time_degree = 0,
                                         double start = 0, double end = 0);

}  // namespace palmette::pde

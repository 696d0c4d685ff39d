// Sums of products of B-splines, with one factor for each axis.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "ops/fields/jets.h"

namespace palmette::pde {

/// The B-splines of one degree on a row of cells. Beyond its ends they repeat if it is periodic, and otherwise go on as
/// the polynomials of the outer cells.
struct Knots {
  static constexpr int kHighestDegree = 7;
  using Values = std::array<double, kHighestDegree + 1>;

  /// Returns the knots whose splines interpolate at these nodes, with the highest odd degree up to `most`. The nodes of
  /// a periodic axis are even, and include both ends.
  static Knots through(std::vector<double> nodes, int most, bool periodic);

  [[nodiscard]] int64_t cells() const { return std::ssize(breaks) - 1; }
  [[nodiscard]] int64_t size() const { return cells() + (periodic ? 0 : degree); }
  [[nodiscard]] double width(int64_t cell) const { return breaks[cell + 1] - breaks[cell]; }
  [[nodiscard]] at::Tensor widths() const;
  [[nodiscard]] double wrapped(double x) const;
  [[nodiscard]] int64_t cell_of(double x) const;
  /// A derivative of the splines `cell` to `cell + degree`, which are those that are not zero there.
  [[nodiscard]] Values values(double x, int64_t cell, int order) const;

  std::vector<double> breaks;  ///< Each repeat of an inner one lets one more derivative jump there.
  int degree = 1;
  bool periodic = false;
};

/// The products of splines that are not zero at a point.
class LocalProducts {
 public:
  explicit LocalProducts(const std::vector<Knots>& axes) : axes_(axes), cells_(axes.size(), -1), point_(axes.size()) {}

  /// Moves to a column of [axes, count].
  void move_to(const at::TensorAccessor<double, 2>& points, int64_t column);
  /// The products' places in a tensor of coefficients, whose last axis runs fastest.
  [[nodiscard]] const std::vector<int64_t>& places() const { return places_; }
  [[nodiscard]] const std::vector<double>& values(const ops::Derivative& by);

 private:
  const std::vector<Knots>& axes_;
  std::vector<int64_t> cells_, places_;
  std::vector<double> point_, values_;
  std::array<std::array<Knots::Values, Knots::kHighestDegree + 1>, 4> known_{};  // By axis and order,
  std::array<uint32_t, 4> has_{};                                                // with a bit for each that is set.
};

/// Several functions on the same axes, of which there are at most four.
struct Spline {
  static constexpr int64_t kMostAxes = 4;

  struct Wanted {
    int64_t function;
    ops::Derivative by;
  };

  /// Returns the spline through values at the nodes. `values` is [functions, nodes...], without the last node of a
  /// periodic axis. It is overwritten.
  static Spline through(const std::vector<std::vector<double>>& nodes, std::vector<Knots> axes, at::Tensor values);
  /// Reads what `stored` gave, and refuses what does not have so many axes and functions.
  static Spline from_stored(const at::Tensor& numbers, int64_t axes, int64_t functions);

  /// Returns [wanted, count] for points [axes, count].
  [[nodiscard]] at::Tensor at(std::span<const Wanted> wanted, const at::Tensor& points) const;
  /// Returns one float64 vector: each axis's degree, 1 if it is periodic, cells and breaks, and then the coefficients.
  [[nodiscard]] at::Tensor stored() const;

  std::vector<Knots> axes;
  at::Tensor coefficients;  ///< float64 [functions, products]
};

/// Asks for the value of each of so many functions.
std::vector<Spline::Wanted> values_of_all(int64_t functions);
int64_t products_of(const std::vector<Knots>& axes);
/// The ends of so many equal cells.
std::vector<double> even_breaks(double low, double high, int64_t cells);

}  // namespace palmette::pde

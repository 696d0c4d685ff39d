#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <vector>

#include "ops/fields/jets.h"

namespace palmette::pde {

/// Products of Legendre polynomials, or along a periodic axis of sines and cosines. They are orthonormal on a box.
///
/// A product belongs to it if its degrees, as shares of the axes' own, have a length of at most 1. That length is
/// Euclidean in up to three dimensions, which resolves all directions alike (Trefethen 2017), and otherwise their sum.
class SeriesBasis {
 public:
  struct Axis {
    double low, high;
    bool periodic;
    int64_t degree;  ///< Along a periodic axis, twice the highest frequency.
  };
  using Index = std::vector<int64_t>;

  /// Each axis's functions and their derivatives at some points, which are worked out on first use.
  class Tables {
   public:
    Tables(const SeriesBasis& basis, at::Tensor points) : axes_(basis.axes()), points_(std::move(points)) {}

    /// [degree + 1, points]
    const at::Tensor& of(size_t axis, int order);

   private:
    std::vector<Axis> axes_;
    at::Tensor points_;
    std::map<std::pair<size_t, int>, at::Tensor> known_;
  };

  /// Refuses to have more than `most` products.
  explicit SeriesBasis(std::vector<Axis> axes, int64_t most = INT64_MAX);

  [[nodiscard]] const std::vector<Axis>& axes() const { return axes_; }
  /// The degrees of each product.
  [[nodiscard]] const std::vector<Index>& indices() const { return indices_; }
  [[nodiscard]] int64_t size() const { return std::ssize(indices_); }
  /// Half of each side of the box.
  [[nodiscard]] std::vector<double> lengths() const;

  /// Returns a derivative of each series in [series, size], as [series, points].
  [[nodiscard]] at::Tensor sums(const at::Tensor& coefficients, const ops::Derivative& by, Tables& tables) const;
  /// Adds to [size, points] a derivative of each product, times a factor for each point.
  void add_products(const at::Tensor& into, const ops::Derivative& by, const at::Tensor& factors, Tables& tables) const;

 private:
  /// Returns each run's product over all axes but the first, as [runs, points].
  [[nodiscard]] at::Tensor other_axes(const ops::Derivative& by, Tables& tables) const;

  std::vector<Axis> axes_;
  std::vector<Index> indices_;  // In runs, within which only the first axis's degree changes.
  std::vector<int64_t> starts_;
  at::Tensor run_degrees_;  // [axes, runs]
  at::Tensor places_;       // Of each product in a table [runs, first degree + 1].
};

}  // namespace palmette::pde

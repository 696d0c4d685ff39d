// The narrow peaks and dips of a formula, such as a small heater, a short pulse or a thin layer.
#pragma once

#include "domains/pde/formulas/expression.h"

namespace palmette::pde {

/// A place where a formula of the coordinates stands far out from all its values nearby, and that evenly spread points
/// are likely to miss. However small it is, it may decide the solution.
struct Spike {
  struct Side {
    int64_t axis;
    double low, high;  ///< Where the spike has fallen to half its height, on a line through its top.
    double reach;      ///< What lies within this distance is nearby.
    [[nodiscard]] double middle() const { return (low + high) / 2; }
    [[nodiscard]] bool is_narrow() const { return 2 * (high - low) < reach; }
  };

  /// Which of the points [coordinates, count] are nearby.
  [[nodiscard]] at::Tensor is_near(const at::Tensor& points) const;
  /// Whether any of them is on the spike, or on a part of the same ridge nearby.
  [[nodiscard]] bool is_seen_at(const at::Tensor& points) const;

  Expression excess;        ///< Positive where the formula is beyond half the spike's height.
  std::vector<Side> sides;  ///< For the coordinates that the formula has.
  bool is_oblique = false;  ///< It is a piece of a longer ridge, which does not run along an axis.
};

/// Finds the spikes in a box by branch and bound. Poles do not count.
///
/// The box is divided into up to 4096 cells, and the formula is sampled around each. A cell is bisected for as long as
/// interval arithmetic allows a value far beyond those samples, down to 2^-36 of each side. From each such value that
/// turns up, lines along the axes lead to the top and give its widths.
std::vector<Spike> spikes_of(const Expression& formula, const std::vector<double>& lower,
                             const std::vector<double>& upper);

/// The formulas of the coordinates alone that make up these residuals: the largest such parts, and the product of those
/// that share a term.
Expressions data_in(const Expressions& residuals);

}  // namespace palmette::pde

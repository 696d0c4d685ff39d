#pragma once

#include "domains/pde/formulas/spikes.h"

namespace palmette::pde {

/// The values of one coordinate at which some formulas jump or have a kink, such as 3 and 4 for where(3 < x < 4, a, b).
/// However narrow the stretch between two of them is, it may decide the solution.
struct Breaks {
  static constexpr double kHair = 1e-8;  ///< Values that differ by less than this share of the length are one.
  /// Looks at the tests that depend on this coordinate alone. It keeps none if there are over a thousand.
  Breaks(const Expressions& formulas, int64_t axis, double low, double high);

  /// Adds breaks at the ends of a spike, and ever further apart on its flanks, unless its ends are breaks already.
  void surround(const Spike::Side& side);

  /// Adds breaks that begin `width` from one of the two ends, and are ever further apart.
  void grade_from(double end, double width);

  /// Whether each stretch that reaches into [from, to] has one of these values.
  [[nodiscard]] bool are_seen_by(const at::Tensor& values, double from, double to) const;
  /// The end of the stretch that follows x.
  [[nodiscard]] double end_after(double x) const;
  [[nodiscard]] double narrowest() const;

  std::vector<double> ends;  ///< Rising, from `low` to `high`.
  double thinnest_grade = INFINITY;
};

}  // namespace palmette::pde

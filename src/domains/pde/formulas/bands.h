#pragma once

#include "domains/pde/formulas/expression.h"

namespace palmette::pde {

/// The bands of one symbol's values in which some formulas differ sharply from those around, such as the temperatures
/// at which a latent heat is taken up. They are the stretches between two tests, and the spikes.
class Bands {
 public:
  Bands(const Expressions& formulas, const Symbol& of);

  [[nodiscard]] bool are_possible() const { return !formulas_.empty(); }
  /// The ends of those that reach into a range. It searches again only when that lies beyond the earlier ones.
  [[nodiscard]] std::vector<std::pair<double, double>> within(double low, double high);

 private:
  void search(double low, double high);

  Expressions formulas_;  // Of the first coordinate, in place of the symbol.
  double low_ = 0, high_ = 0;
  std::vector<std::pair<double, double>> found_;
};

/// The largest parts of some formulas that may peak where a field meets another, or a coordinate, such as
/// exp(-(u - v)^2). No band of one symbol tells where.
Expressions sharp_couplings_in(const Expressions& formulas);

}  // namespace palmette::pde

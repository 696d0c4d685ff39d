#pragma once

#include "domains/pde/formulas/expression.h"

namespace palmette::pde {

/// The bands of a quantity's values in which some formulas differ sharply from those around, such as the temperatures
/// at which a latent heat is taken up. They are the stretches between two tests, and the spikes.
class Bands {
 public:
  /// `formulas` have the first coordinate in place of the quantity.
  Bands(Expression quantity, Expressions formulas) : of(std::move(quantity)), formulas_(std::move(formulas)) {}

  /// The ends of those that reach into a range. It searches again only when that lies beyond the earlier ones.
  [[nodiscard]] std::vector<std::pair<double, double>> within(double low, double high);

  Expression of;

 private:
  void search(double low, double high);

  Expressions formulas_;
  double low_ = 0, high_ = 0;
  std::vector<std::pair<double, double>> found_;
};

/// Returns the bands of each field and derivative that may have any, and of each sum or product through which alone
/// several symbols reach a sharp call, such as u - v in exp(-(u - v)^2).
std::vector<Bands> bands_in(const Expressions& formulas);

/// The largest parts of some formulas that may peak where a field meets another, or a coordinate, such as
/// exp(-(u - v)^2), and the parts in which two steps may make a pulse. No band of one symbol tells where.
Expressions sharp_couplings_in(const Expressions& formulas);

}  // namespace palmette::pde

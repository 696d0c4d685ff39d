// Interval arithmetic: bounds on a formula of the coordinates over whole boxes.
#pragma once

#include "domains/pde/formulas/expression.h"

namespace palmette::pde {

/// Bounds that hold every value of the formula in each box. `boxes` has the ends [coordinates, count]. The bounds may
/// be too wide, by less and less as a box shrinks. Values that are NaN do not count.
Intervals enclosure(const Expression& formula, const Intervals& boxes);

/// The range of a function's values at the corners and the centre of each box. For a smooth one in a small box, that
/// is nearly its whole range.
Intervals range_at_corners(const decltype(Function::evaluate)& evaluate, const std::vector<Intervals>& sides);

/// Halves each bracket so many times. A test gives the same at its low end as at first, and the other at its high end.
Intervals narrowed(Intervals brackets, const std::function<at::Tensor(const at::Tensor&)>& test, int times = 50);

}  // namespace palmette::pde

#pragma once

#include "domains/pde/equations/collocation.h"
#include "domains/pde/shapes/geometry.h"

namespace palmette::pde {

/// The ends of an axis just beyond which the equations are singular, as r = 0 is just inside a thin wire, each with its
/// distance from that point. The solution then changes on every scale down to that distance.
std::map<double, double> singular_ends(const Term& equations, const Geometry& geometry, int64_t axis);

}  // namespace palmette::pde

#pragma once

#include <optional>

#include "domains/pde/series/series.h"

namespace palmette::pde {

/// The eigenfunction whose eigenvalue is nearest to the first guess, as far as a small series shows it. Its one unknown
/// is that eigenvalue. There is none if the iteration does not settle, as when two are equally near.
std::optional<Series> nearest_mode(const Space& space, const Equations& equations);

}  // namespace palmette::pde

#pragma once

#include <optional>

#include "domains/pde/series/series.h"

namespace palmette::pde {

struct NearestMode {
  Series mode;
  double guess;  ///< The first one, or a closer one that has the same nearest mode.
};

/// The eigenfunction whose eigenvalue is nearest to the first guess, as far as a small series shows it. Its one unknown
/// is that eigenvalue. There is none if the iteration does not settle, as when two are equally near.
std::optional<NearestMode> nearest_mode(const Space& space, const Equations& equations);

}  // namespace palmette::pde

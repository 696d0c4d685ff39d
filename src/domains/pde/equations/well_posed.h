// Faults in the statement of a problem that can be found before any training.
#pragma once

#include "domains/pde/equations/equations.h"

namespace palmette::pde {

/// A derivative of a formula that abs, min or max make jump, which would miss the jump.
void refuse_hidden_jumps(const Space& space);

/// A region whose two ends along a periodic coordinate differ.
void refuse_unmatched_sides(const Space& space);

/// A condition that says 0 = q at some point, as r u_r = q does at r = 0.
void refuse_empty_conditions(const Space& space, const Equations& equations);

/// A part of the boundary that has no condition, although a field diffuses or flows in through it.
void refuse_open_boundary(const Space& space, const Equations& equations);

/// A part of the boundary with two conditions, where a single field diffuses and so takes one.
void refuse_crowded_boundary(const Space& space, const Equations& equations);

/// Whether a second derivative has a factor that jumps along its coordinate, which is seldom what is meant.
bool has_a_jump_outside_its_flux(const Space& space, const Equations& equations);

}  // namespace palmette::pde

// What changes the subspace of low-rank-adam from outside.
#pragma once

#include "palmette/core/parameter.h"

namespace palmette::optim {

inline constexpr const char* kProjection = "projection";

/// The leading singular vectors of a parameter's change, on the side of `old` and as many. `old` if there are none.
/// Each matrix of a stack has its own.
at::Tensor leading_projection(const at::Tensor& change, const at::Tensor& old);

/// Takes the moments along: with R = new^T old, m <- R m and v <- (R * R) max(v - m^2, 0) + (R m)^2, once both are
/// corrected for their zero start. The slot must hold its "betas".
void change_projection(const NamedState& slot, const at::Tensor& projection);

}  // namespace palmette::optim

// The energy of a function on a grid, with its gradient.
#pragma once

#include <ATen/core/Tensor.h>

#include "backend/cpu/grid.h"

namespace palmette::ops {

using kernels::Mesh;

/// Computes kernels::grid_energy on flat tensors. `gradient` may be undefined.
double grid_energy(const Mesh& mesh, bool area, const at::Tensor& u, const at::Tensor& gradient);
double grid_energy_reference(const Mesh& mesh, bool area, const at::Tensor& u, const at::Tensor& gradient);

}  // namespace palmette::ops

// Rounded matrices in the layout of packed models.
#pragma once

#include "compress/rounding/grid.h"
#include "ops/packed/panel_matrix.h"

namespace palmette::compress {

/// The grid is one of Grid::Home::kPacked, and the matrix is on the CPU.
ops::PanelMatrix packed_matrix(const Grid& grid, const RoundedMatrix& matrix, int64_t inputs);
/// The size of that.
int64_t packed_bytes(const Grid& grid, int64_t outputs, int64_t inputs);

}  // namespace palmette::compress

#include "compress/rounding/packed_grids.h"

#include <ATen/ATen.h>

#include "ops/packed/coded_panels.h"
#include "ops/parallel.h"

namespace palmette::compress {

ops::PanelMatrix packed_matrix(const Grid& grid, const RoundedMatrix& m, int64_t inputs) {
  if (!grid.rotated) return ops::pack_int8((m.codes - 127).view(at::kChar), m.scales, grid.group);
  return ops::pack_codes({inputs, m.codes, at::tensor(grid.levels), m.steps, m.scales, m.input_scales});
}

int64_t packed_bytes(const Grid& grid, int64_t outputs, int64_t inputs) {
  if (grid.rotated) return ops::coded_bytes(grid.bits(), outputs, inputs);
  return ops::divide_up(outputs, kernels::kPanelWidth) * kernels::kPanelWidth * (inputs + 2 * inputs / grid.group);
}

}  // namespace palmette::compress

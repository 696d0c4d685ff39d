#include "compress/rounding/packed_grids.h"

#include <ATen/ATen.h>

#include "ops/packed/coded_panels.h"
#include "ops/parallel.h"
#include "ops/sparse/masks.h"

namespace palmette::compress {
namespace {

/// The most weights that a mask of any pattern keeps, or 0 without one.
int64_t room_of(const Grid& grid, int64_t outputs, int64_t inputs) {
  return grid.is_masked() ? outputs * Pattern{.sparsity = grid.sparsity}.kept(inputs) : 0;
}

}  // namespace

std::vector<Grid> masked_grids(const at::Tensor& weight, const RoundingChain& chain, const Grid* type) {
  std::vector<Grid> grids;
  std::ranges::copy_if(all_grids(), std::back_inserter(grids), &Grid::is_masked);
  if (chain.pattern() || ops::is_pruned(weight, ops::kBeyondRounding)) {
    const double own = 1 - weight.count_nonzero().item<double>() / static_cast<double>(weight.numel());
    for (Grid& grid : grids) grid.sparsity = chain.pattern() ? chain.pattern()->sparsity : own;
  } else if (type == nullptr) {
    grids = {grids[0], grids[0], grids[0], grids[1], grids[1]};
    for (size_t i = 0; const double sparsity : {0.75, 0.5, 0.25, 0.5, 0.25}) grids[i++].sparsity = sparsity;
  }
  return grids;
}

ops::PanelMatrix packed_matrix(const Grid& grid, const RoundedMatrix& m, int64_t inputs) {
  if (!grid.has_steps()) return ops::pack_int8((m.codes - 127).view(at::kChar), m.scales, grid.group);
  return ops::pack_codes({inputs, m.codes, at::tensor(grid.levels), m.steps, m.scales, m.input_scales,
                          room_of(grid, m.codes.size(0), inputs)});
}

int64_t packed_bytes(const Grid& grid, int64_t outputs, int64_t inputs) {
  if (grid.has_steps()) return ops::coded_bytes(grid.bits(), outputs, inputs, room_of(grid, outputs, inputs));
  return ops::divide_up(outputs, kernels::kPanelWidth) * kernels::kPanelWidth * (inputs + 2 * inputs / grid.group);
}

}  // namespace palmette::compress

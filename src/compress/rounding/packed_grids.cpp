#include "compress/rounding/packed_grids.h"

#include <ATen/ATen.h>

#include "ops/device.h"
#include "ops/packed/coded_panels.h"
#include "ops/parallel.h"
#include "ops/sparse/masks.h"

namespace palmette::compress {
namespace {

/// The most weights that a mask of any pattern keeps, or 0 without one.
int64_t room_of(const Grid& grid, int64_t outputs, int64_t inputs) {
  return grid.is_masked() ? outputs * Pattern{.sparsity = grid.sparsity}.kept(inputs) : 0;
}

/// The codes of the same levels on another grid, which must have those that are used.
at::Tensor recoded(const at::Tensor& codes, const Grid& from, const Grid& to) {
  const at::Tensor table = at::searchsorted(at::tensor(to.levels), at::tensor(from.levels)).to(at::kByte);
  return ops::upload(table, codes.device()).index_select(0, codes.flatten().to(at::kInt)).view_as(codes);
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

std::vector<Grid> two_tier_grids(int64_t outputs) {
  std::vector<Grid> grids;
  for (const char* name : {"P2", "P3", "P4", "P5"}) {
    for (const int64_t parts : {48, 24, 12, 6, 3}) {
      Grid grid = grid_named("P6");
      grid.name = fmt::format("{}+P6", name);
      grid.rest = &grid_named(name);
      grid.leading = outputs / parts / kernels::kPanelWidth * kernels::kPanelWidth;
      if (grid.leading > 0) grids.push_back(std::move(grid));
    }
  }
  return grids;
}

RoundedMatrix round_rows(const RoundingChain& chain, const at::Tensor& rows, const at::Tensor& indices,
                         const LayerInputs& inputs, const Grid& grid, const at::Tensor& kept) {
  if (grid.rest == nullptr) return chain.round(rows, inputs, grid, kept);
  const at::Tensor leads = indices.cpu() < grid.leading;
  std::vector<RoundedMatrix> parts;
  std::vector<at::Tensor> places;
  for (const auto& [tier, is_own] : {std::pair(&grid, leads), std::pair(grid.rest, ~leads)}) {
    if (!is_own.any().item<bool>()) continue;
    const at::Tensor own = places.emplace_back(ops::upload(is_own.nonzero().flatten(), rows.device()));
    RoundedMatrix& part = parts.emplace_back(chain.round(rows.index_select(0, own), inputs, *tier));
    part.codes = recoded(part.codes, *tier, grid);
  }
  return RoundedMatrix::stacked(parts).rows(at::cat(places).argsort());
}

ops::PanelMatrix packed_matrix(const Grid& grid, const RoundedMatrix& m, int64_t inputs) {
  if (!grid.has_steps()) return ops::pack_int8((m.codes - 127).view(at::kChar), m.scales, grid.group);
  if (grid.rest != nullptr) {
    std::vector<at::Tensor> parts = m.codes.slice(0, grid.leading).split(4096);  // The indices are four times as large.
    for (at::Tensor& part : parts) part = recoded(part, grid, *grid.rest);
    return ops::pack_codes({inputs, at::cat(std::exchange(parts, {})), at::tensor(grid.rest->levels), m.steps, m.scales,
                            m.input_scales, 0, m.codes.slice(0, 0, grid.leading)});
  }
  return ops::pack_codes({inputs, m.codes, at::tensor(grid.levels), m.steps, m.scales, m.input_scales,
                          room_of(grid, m.codes.size(0), inputs)});
}

int64_t packed_bytes(const Grid& grid, int64_t outputs, int64_t inputs) {
  if (grid.rest != nullptr) return ops::coded_bytes(grid.rest->bits(), outputs, inputs, 0, grid.leading);
  if (grid.has_steps()) return ops::coded_bytes(grid.bits(), outputs, inputs, room_of(grid, outputs, inputs));
  return ops::divide_up(outputs, kernels::kPanelWidth) * kernels::kPanelWidth * (inputs + 2 * inputs / grid.group);
}

}  // namespace palmette::compress

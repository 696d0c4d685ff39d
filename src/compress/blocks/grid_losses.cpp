#include "compress/blocks/grid_losses.h"

#include <ATen/ATen.h>

#include "compress/rounding/packed_grids.h"

namespace palmette::compress {

std::vector<double> grid_losses(const Sensitivity& matrix, std::span<const Grid> grids, const RoundingRecipe& recipe) {
  if (!RowSample::can_draw(matrix)) return std::vector<double>(grids.size());
  const RowSample sample(matrix);
  const at::Tensor gram = recipe.regularised(sample.gram, sample.tokens);
  const LayerInputs seen(gram, sample.rows.square().mean(0));
  const RoundingChain chain = recipe.chain.unrefined();
  std::map<double, std::pair<at::Tensor, at::Tensor>> pruned;  // The rows and their mask, for each sparsity.
  std::vector<at::Tensor> results;
  for (const Grid& grid : grids) {
    const auto [place, is_new] = pruned.try_emplace(grid.sparsity, sample.rows, at::Tensor());
    auto& [rows, kept] = place->second;
    if (is_new && grid.is_masked()) kept = chain.kept_of(sample.rows, rows, gram, grid);
    results.push_back(round_rows(chain, rows, sample.indices, seen, grid, kept).weight(grid, rows.size(1)));
  }
  return sample.losses(results);
}

}  // namespace palmette::compress

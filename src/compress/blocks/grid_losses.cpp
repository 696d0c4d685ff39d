#include "compress/blocks/grid_losses.h"

#include <ATen/ATen.h>

#include "ops/dense/matmul.h"

namespace palmette::compress {

void Observations::add_gradient(const at::Tensor& gradient) {
  const at::Tensor squares = gradient.to(at::kFloat).square();
  influence.push_back(squares.sum(1));
  add_importance(squares.sum(0));
}

void Observations::add_importance(const at::Tensor& more) {
  importance = importance.defined() ? importance + more : more;
}

Sensitivity Observations::sensitivity(double factor, std::function<at::Tensor(const at::Tensor&)> rows) const {
  return {at::cat(inputs).to(at::kFloat), at::cat(influence) * factor, importance / importance.sum().clamp_min(1e-30),
          std::move(rows)};
}

std::vector<double> grid_losses(const Sensitivity& matrix, std::span<const Grid> grids, const RoundingRecipe& recipe) {
  constexpr int64_t kRows = 32, kEvery = 4;  // One token in so many is held out.
  const int64_t tokens = matrix.inputs.size(0), inputs = matrix.inputs.size(1);
  std::vector<double> losses(grids.size());
  if (tokens < kEvery) return losses;
  const at::Tensor runs = matrix.inputs.slice(0, 0, tokens / kEvery * kEvery).view({-1, kEvery, inputs});
  const at::Tensor influence = matrix.influence.slice(0, kEvery - 1, std::nullopt, kEvery).to(at::kDouble);
  ops::GramSum gram;
  for (int64_t i = 0; i + 1 < kEvery; ++i) gram.add(runs.select(1, i).contiguous());
  // Rows are drawn in proportion to their importance, so each then counts alike.
  const at::Tensor shares = matrix.importance.to(at::kDouble).cumsum(0);
  const at::Tensor places = (at::arange(kRows, shares.options()) + 0.5) / kRows * shares[-1];
  const at::Tensor rows = matrix.rows(at::searchsorted(shares, places).clamp_max(shares.numel() - 1));
  const LayerInputs seen(recipe.regularised(gram.finish(), runs.size(0) * (kEvery - 1)), rows.square().mean(0));
  const RoundingChain chain = recipe.chain.unrefined();
  std::vector<at::Tensor> errors;
  for (const Grid& grid : grids) errors.push_back(chain.round(rows, seen, grid).weight(grid, inputs) - rows);
  const at::Tensor squares = ops::matmul(runs.select(1, -1).contiguous(), at::cat(errors).t()).square_();
  const at::Tensor means = (squares * influence.unsqueeze(1)).sum(0).view({-1, kRows}).mean(1);
  const at::Tensor found = (means * shares[-1] * matrix.influence.sum() / influence.sum().clamp_min(1e-300)).cpu();
  std::copy_n(found.const_data_ptr<double>(), losses.size(), losses.begin());
  return losses;
}

}  // namespace palmette::compress

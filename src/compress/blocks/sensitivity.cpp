#include "compress/blocks/sensitivity.h"

#include <ATen/ATen.h>

#include "ops/dense/matmul.h"

namespace palmette::compress {

void Observations::add_gradient(const at::Tensor& given) {
  // No error of the matrix reaches a token whose inputs are zero, and a norm makes the gradient of such a token huge.
  const at::Tensor gradient = given.to(at::kFloat) * inputs.at(influence.size()).ne(0).any(1, true);
  const at::Tensor squares = gradient.square();
  influence.push_back(squares.sum(1));
  add_importance(squares.sum(0));
  if (head_width == 0) return;
  // A few tokens have huge gradients, so each counts by its length and not by the square of that.
  const at::Tensor heads = gradient.unflatten(1, {-1, head_width}).transpose(0, 1);
  const at::Tensor gram = (heads / heads.norm(2, {2}, true).clamp_min(1e-30)).mT().bmm(heads);
  at::Tensor& sum = head_grams.at((influence.size() + 1) % 2);
  sum = sum.defined() ? sum + gram : gram;
}

void Observations::add_importance(const at::Tensor& more) {
  importance = importance.defined() ? importance + more : more;
}

Sensitivity Observations::sensitivity(double factor, std::function<at::Tensor(const at::Tensor&)> rows) const {
  return {at::cat(inputs).to(at::kFloat), at::cat(influence) * factor, importance / importance.sum().clamp_min(1e-30),
          std::move(rows), head_grams};
}

RowSample::RowSample(const Sensitivity& matrix)
    : tokens(matrix.inputs.size(0) / kEvery * (kEvery - 1)), matrix_(matrix) {
  const int64_t end = matrix.inputs.size(0) / kEvery * kEvery;
  ops::GramSum sum;
  for (int64_t i = 0; i + 1 < kEvery; ++i) sum.add(matrix.inputs.slice(0, i, end, kEvery).contiguous());
  gram = sum.finish();
  // Rows are drawn in proportion to their importance, so each then counts alike.
  const at::Tensor shares = matrix.importance.to(at::kDouble).cumsum(0);
  const at::Tensor places = (at::arange(kRows, shares.options()) + 0.5) / kRows * shares[-1];
  indices = at::searchsorted(shares, places).clamp_max(shares.numel() - 1);
  rows = matrix.rows(indices);
}

std::vector<double> RowSample::losses(const std::vector<at::Tensor>& results) const {
  const auto held_out = [](const at::Tensor& x) { return x.slice(0, kEvery - 1, std::nullopt, kEvery).contiguous(); };
  const at::Tensor influence = held_out(matrix_.influence).to(at::kDouble);
  const at::Tensor errors = (at::stack(results) - rows).flatten(0, 1);
  const at::Tensor squares = ops::matmul(held_out(matrix_.inputs), errors.t()).square_();
  const at::Tensor means = (squares * influence.unsqueeze(1)).sum(0).view({-1, kRows}).mean(1);
  const at::Tensor found =
      (means * matrix_.importance.sum() * matrix_.influence.sum() / influence.sum().clamp_min(1e-300)).cpu();
  return {found.const_data_ptr<double>(), found.const_data_ptr<double>() + found.numel()};
}

}  // namespace palmette::compress

#include "ops/right_factor.h"

#include <ATen/ATen.h>

#include <numeric>

#include "ops/parallel.h"

namespace palmette::ops {
namespace {

constexpr int64_t kTallRows = 256;

RightFactor::Layout fastest_when_tall(const at::Tensor& matrix) {
  const std::vector<int64_t> counts = entries_per_column(matrix);
  const auto entries = static_cast<double>(std::reduce(counts.begin(), counts.end()));
  if (sparse_product_cost(entries / static_cast<double>(matrix.numel())) < 1) return SparseMatrix(matrix);
  // Strassen's sums would turn an empty column's exact zeros into noise, and hide the next layer's dead input.
  const auto large_and_even = [](int64_t size) { return size >= 512 && size % 2 == 0; };
  if (std::ranges::all_of(matrix.sizes(), large_and_even) && std::ranges::min(counts) > 0)
    return StrassenMatrix(matrix);
  return PackedMatrix(matrix);
}

}  // namespace

RightFactor::RightFactor(const at::Tensor& matrix, int64_t rows)
    : tall_(rows >= kTallRows),
      layout_(tall_ && is_cpu_float(matrix) ? fastest_when_tall(matrix) : PackedMatrix(matrix)) {}

bool RightFactor::suits(int64_t rows) const { return tall_ == (rows >= kTallRows); }

at::Tensor RightFactor::multiply(const at::Tensor& a, const at::Tensor& bias) const {
  if (const auto* sparse = std::get_if<SparseMatrix>(&layout_)) return sparse->multiply(a, bias);
  if (const auto* strassen = std::get_if<StrassenMatrix>(&layout_)) return strassen->multiply(a, bias);
  return matmul(a, std::get<PackedMatrix>(layout_), bias);
}

}  // namespace palmette::ops

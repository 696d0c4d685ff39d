#include "ops/dense/spectral.h"

#include <ATen/ATen.h>

#include "core/device.h"
#include "ops/dense/cholesky.h"
#include "ops/device.h"

namespace palmette::ops {

// cuSOLVER refuses sizes from about 25,000, and may fail on the many equal eigenvalues of a singular matrix.
bool SpectralSolver::suits(const at::Tensor& gram) {
  constexpr int64_t kLargest = 20000, kCopies = 5;
  return traits_of(gram.device()).queued && gram.size(0) <= kLargest &&
         kCopies * static_cast<int64_t>(gram.nbytes()) <= available_memory(gram.device()) && ops::cholesky(gram, 0.0);
}

SpectralSolver::SpectralSolver(const at::Tensor& matrix) {
  const auto [values, vectors] = at::linalg_eigh(matrix);
  std::tie(values_, vectors_) = std::pair(values.clamp_min(0), vectors.to(at::kHalf));
}

// No entry grows beyond its row's length, so rows of one length keep within float16's range.
void SpectralSolver::solve(const at::Tensor& rows, double shift) const {
  constexpr double kLength = 1 << 14;
  const at::Tensor scales = at::linalg_vector_norm(rows, 2, 1, true).clamp_min_(1e-20).div_(kLength);
  const at::Tensor least = values_[0] + shift;
  at::Tensor scaled = at::empty_like(rows, at::kHalf);
  at::div_out(scaled, rows, scales);
  at::Tensor out = rows;
  at::mul_out(out, scaled.mm(vectors_).mul_(least / (values_ + shift)).mm(vectors_.t()), scales / least);
}

}  // namespace palmette::ops

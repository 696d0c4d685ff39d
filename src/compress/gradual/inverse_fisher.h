// M-FAC: products with, and the diagonal of, the inverse of F = damp I + G^T G / m, for m gradients as the rows of G.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>

#include "core/registry.h"

namespace palmette::compress {

/// The inverse of F, in float64. With L L^T = m damp I + G G^T and V = L^-1 G, it is (I - V^T V) / damp.
class InverseFisher {
 public:
  /// `gradients` is [blocks, m, size], and the vectors are [blocks, size].
  InverseFisher(const at::Tensor& gradients, double damp);

  [[nodiscard]] at::Tensor diagonal() const;
  [[nodiscard]] at::Tensor times(const at::Tensor& x) const;

 private:
  at::Tensor whitened_;
  double damp_;
};

void require_memory_for_gradients(const Options& options, int64_t weights);
/// One round of mfac-prune, after which the masks keep `keep` weights. The dropped ones are left for the caller to
/// zero.
void prune_by_fisher(const Options& options, std::span<const at::Tensor> weights, std::span<const at::Tensor> masks,
                     int64_t keep, const std::function<std::vector<at::Tensor>(int64_t)>& sample);

}  // namespace palmette::compress

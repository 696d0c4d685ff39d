// Layers that store, and train, only their kept weights: SparseProp (Nikdan et al. 2023, arXiv:2302.04852).
// For float32 on the CPU they skip the zeros and are differentiable once. Anything else is made dense for ATen,
// as is a layer that keeps most of its weights when there are many samples.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <memory>

namespace palmette {

struct SparseIndex;

/// Which weights of a layer are kept. Their values are a vector, in the order of weight.masked_select(mask).
class SparsePattern {
 public:
  /// `mask` is boolean, shaped like the weight of a linear or a 2-D convolution layer. Throws InputError.
  explicit SparsePattern(const at::Tensor& mask, int64_t groups = 1);

  /// The number of kept weights.
  [[nodiscard]] int64_t size() const;
  /// The weight with these values. It is differentiable.
  [[nodiscard]] at::Tensor dense(const at::Tensor& values) const;

 private:
  friend struct SparseIndex;
  std::shared_ptr<const SparseIndex> index_;
};

/// A convolution's stride, padding and dilation, for height and width. The padding is zeros, on both sides.
struct Conv2dGeometry {
  std::array<int64_t, 2> stride = {1, 1};
  std::array<int64_t, 2> padding = {0, 0};
  std::array<int64_t, 2> dilation = {1, 1};
};

/// Compute at::linear and at::conv2d with the weight pattern.dense(values). `bias` may be undefined. Both throw
/// InputError.
at::Tensor sparse_linear(const at::Tensor& x, const SparsePattern& pattern, const at::Tensor& values,
                         const at::Tensor& bias = {});
at::Tensor sparse_conv2d(const at::Tensor& x, const SparsePattern& pattern, const at::Tensor& values,
                         const at::Tensor& bias = {}, const Conv2dGeometry& geometry = {});

}  // namespace palmette

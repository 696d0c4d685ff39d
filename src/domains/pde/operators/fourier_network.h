#pragma once

#include "core/problem.h"

namespace palmette::pde {

/// The Fourier neural operator (Li et al. 2021), as a function of one vector of weights.
///
/// It lifts a function's values and the coordinates to `width` channels. Each layer then gives GELU(W v + b + K v),
/// where K multiplies each of v's lowest Fourier modes by a matrix of its own. The last has no GELU, and two pointwise
/// layers follow it. No weight depends on the grid.
class FourierNetwork {
 public:
  struct Shape {
    int64_t inputs, outputs, width, layers;
    std::vector<int64_t> modes;  ///< Along each axis, the frequencies below this are kept.
  };

  /// The discrete Fourier transform to the kept modes and back, for each axis of a grid. With so few modes, a matrix
  /// product is the quicker way.
  struct Grid {
    std::vector<at::Tensor> forward, backward;
    at::Tensor coordinates;  ///< [nodes..., axes], in [-1, 1].
  };

  explicit FourierNetwork(Shape shape);

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] at::Tensor first_weights(uint64_t seed) const;
  /// Refuses a grid that is too coarse for the modes.
  [[nodiscard]] Grid grid(at::IntArrayRef nodes, const at::TensorOptions& like) const;
  /// Maps [functions, nodes..., inputs] to [functions, nodes..., outputs]. `weights` has the layout's pieces.
  [[nodiscard]] at::Tensor operator()(const std::vector<at::Tensor>& weights, const Grid& grid,
                                      const at::Tensor& inputs) const;
  [[nodiscard]] std::vector<at::Tensor> pieces_of(const at::Tensor& x) const;

 private:
  Shape shape_;
  Layout layout_;
};

}  // namespace palmette::pde

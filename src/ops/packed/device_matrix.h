// Products of a few rows on a GPU. The twin of each is at::linear on the unpacked weights.
#pragma once

#include <span>
#include <vector>

#include "ops/nn/layers.h"
#include "ops/packed/panel_matrix.h"

namespace palmette::gpu {
struct Matrix;
}

namespace palmette::ops {

/// A layer's weights in a device's memory, as its kernels read them. Packed ones stay packed.
class DeviceMatrix {
 public:
  /// Whether the matrix is smaller there than a dense one of 16 bits, and the device has a kernel for it.
  static bool takes(const PanelMatrix& matrix, at::Device device);
  /// About what it takes of the device's memory.
  static int64_t bytes_of(const PanelMatrix& matrix);
  /// A plain weight [outputs, inputs] where it lies, if its device has a kernel for it.
  static std::optional<DeviceMatrix> viewing(const at::Tensor& weight);

  DeviceMatrix(const PanelMatrix& matrix, at::Device device);

  [[nodiscard]] int64_t outputs() const { return parts_.outputs; }
  [[nodiscard]] gpu::Matrix memory() const;

  /// x W^T + bias in the type of x, without gradients. `bias` may be undefined. Many rows unpack W for the while.
  [[nodiscard]] at::Tensor multiply(const at::Tensor& x, const at::Tensor& bias) const;

 private:
  explicit DeviceMatrix(PanelMatrix::Parts parts) : parts_(std::move(parts)) {}

  [[nodiscard]] at::Tensor multiply_unpacked(const at::Tensor& x, const at::Tensor& bias) const;

  PanelMatrix::Parts parts_;  // But for codes, its values and scales are by row.
  at::Tensor gaps_, starts_;
};

/// A matrix and its bias, which may be undefined.
struct DeviceLayer {
  DeviceMatrix weight;
  at::Tensor bias;
};

/// The outputs of up to three layers for one row of x, normalised, in one launch. They follow one another in float32.
at::Tensor normalise_and_multiply(const at::Tensor& x, const Norm& norm, std::span<const DeviceLayer> layers);

/// Adds `scale` times a layer's outputs to `sum`, for one row of x after any activation. A gate's row has twice the
/// layer's inputs, of which the second half multiply the first.
void add_product(const at::Tensor& sum, double scale, const at::Tensor& x, const DeviceLayer& layer,
                 std::optional<Activation> activation = std::nullopt);

/// Matrices of one shape, among which each row of an input chooses on the device, as tokens do among experts.
class RoutedMatrices {
 public:
  static bool runs_on(at::Device device);

  RoutedMatrices(std::vector<DeviceMatrix> matrices, at::Device device);

  /// Multiplies each row of x by the transpose of the matrix that `chosen` [rows] names. No two rows share a reading of
  /// their weights, so it suits few.
  [[nodiscard]] at::Tensor multiply(const at::Tensor& x, const at::Tensor& chosen) const;

 private:
  std::vector<DeviceMatrix> matrices_;
  at::Tensor table_;  // Their addresses and sizes.
  uint32_t kinds_ = 0;
};

}  // namespace palmette::ops

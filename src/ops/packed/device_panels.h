#pragma once

#include <vector>

#include "ops/packed/panel_matrix.h"

namespace palmette::gpu {
struct Panels;
}

namespace palmette::ops {

/// A packed matrix that stays packed in a device's memory. The twin of its product is at::linear on unpack().
class DevicePanels {
 public:
  /// Whether the kernels can read its groups of scales.
  static bool reads(const PanelMatrix& matrix);
  /// Whether the matrix is smaller than a dense one of 16 bits, and the device has a kernel for it.
  static bool takes(const PanelMatrix& matrix, at::Device device);
  /// What it takes of the device's memory.
  static int64_t bytes_of(const PanelMatrix& matrix);

  DevicePanels(const PanelMatrix& matrix, at::Device device);

  /// x W^T + bias in the type of x, without gradients. `bias` may be undefined. Many rows unpack W for the while.
  [[nodiscard]] at::Tensor multiply(const at::Tensor& x, const at::Tensor& bias) const;

 private:
  friend class RoutedPanels;
  [[nodiscard]] gpu::Panels memory() const;

  PanelMatrix::Parts parts_;
  at::Tensor starts_;
};

/// Matrices of one shape, among which each row of an input chooses on the device, as tokens do among experts.
class RoutedPanels {
 public:
  static bool runs_on(at::Device device);

  explicit RoutedPanels(std::vector<DevicePanels> matrices);

  /// Multiplies each row of x by the transpose of the matrix that `chosen` [rows] names. No two rows share a reading of
  /// their weights, so it suits few.
  [[nodiscard]] at::Tensor multiply(const at::Tensor& x, const at::Tensor& chosen) const;

 private:
  std::vector<DevicePanels> matrices_;
  at::Tensor table_;  // Their addresses and sizes.
};

}  // namespace palmette::ops

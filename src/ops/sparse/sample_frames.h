// How a sparse layer's samples are cut into chunks that fit the cache, and laid out with a row for each feature.
#pragma once

#include <memory>
#include <vector>

#include "backend/cpu/sparse_layer.h"
#include "palmette/ops/sparse.h"

namespace palmette::ops {

class SampleFrame {
 public:
  virtual ~SampleFrame() = default;

  [[nodiscard]] virtual int64_t lanes(int64_t chunk) const = 0;

  /// Copy between a chunk of a contiguous tensor and its rows. A load into rows that were zero at first leaves zeros in
  /// every lane that holds no sample.
  virtual void load_input(const float* x, int64_t chunk, float* rows) const = 0;
  virtual void store_input(const float* rows, int64_t chunk, float* x) const = 0;
  virtual void load_output(const float* y, int64_t chunk, float* rows) const = 0;
  virtual void store_output(const float* rows, int64_t chunk, float* y) const = 0;

  [[nodiscard]] kernels::FeatureRows layout(int64_t chunk) const {
    return {x_offsets.data(), y_stride, lanes(chunk), runs, x_run_stride};
  }

  std::vector<int64_t> output_shape;
  int64_t chunks = 0;
  std::vector<int64_t> x_offsets;
  int64_t x_floats = 0;
  int64_t y_stride = 0;
  int64_t runs = 1;
  int64_t x_run_stride = 0;
  int64_t overlapping = 1;  ///< The rows of x overlap only within runs of so many.
};

/// Returns the frame of a linear layer, for x [samples, inputs].
std::shared_ptr<const SampleFrame> linear_frame(int64_t samples, int64_t inputs, int64_t outputs);

/// Returns the frame of a convolution, for x [images, channels, height, width]. Throws InputError if the kernel does
/// not fit.
std::shared_ptr<const SampleFrame> convolution_frame(at::IntArrayRef x_shape, at::IntArrayRef weight_shape,
                                                     const Conv2dGeometry& geometry);

}  // namespace palmette::ops

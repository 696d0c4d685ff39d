#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include <functional>
#include <span>
#include "ops/dense/right_factor.h"
#include "ops/nn/layers.h"
#include "ops/packed/device_matrix.h"
#include "ops/packed/panel_matrix.h"
#include "palmette/ops/sparse.h"

namespace palmette::nn {

/// A linear layer, which may have packed weights, a low-rank adapter or a sparse pattern.
class Linear {
 public:
  /// `weight` is [out, in]; `bias` may be undefined.
  Linear(at::Tensor weight, at::Tensor bias) : weight_(std::move(weight)), bias_(std::move(bias)) {}

  /// A layer that can only be run, on the CPU. It has no weight().
  Linear(ops::PanelMatrix weight, at::Tensor bias) : bias_(std::move(bias)), panels_(std::move(weight)) {}

  /// A layer that can only be run, on a device, where it takes inputs of `type`.
  Linear(ops::DeviceMatrix weight, at::Tensor bias, at::ScalarType type)
      : bias_(std::move(bias)), device_matrix_(std::move(weight)), training_type_(type) {}

  /// The type in which the layer is best given x. Its output then has that type too.
  [[nodiscard]] at::ScalarType input_type(const at::Tensor& x) const;

  /// Applies the layer to x [rows, in]. Without gradients the packed weight is kept until the weight changes.
  at::Tensor operator()(const at::Tensor& x) const {
    at::Tensor y = with_bias(x, bias_);
    if (tap) tap(x, y);
    return y;
  }
  [[nodiscard]] at::Tensor with_bias(const at::Tensor& x, const at::Tensor& bias) const;

  /// Packs the weight now, so that threads may then run so many rows side by side without gradients.
  const ops::RightFactor& prepared(int64_t rows) const;

  /// The layer then acts as if its weight had `scale` up down added. If `masked`, that is added only where the weight
  /// is not zero, so that a pruned weight stays pruned when the two are merged. Otherwise `dropout` acts on the
  /// adapter's input in training.
  void adapt(at::Tensor down, at::Tensor up, double scale, bool masked, double dropout = 0) {
    adapter_ = {std::move(down), std::move(up), scale, masked, dropout};
  }
  /// The weight with its adapter added, if it has one.
  [[nodiscard]] at::Tensor merged_weight() const;
  /// A copy to run many times without gradients. A masked adapter is merged into it, since each run would form the sum.
  [[nodiscard]] Linear for_decoding() const {
    return adapter_.masked ? Linear(merged_weight().detach(), bias_) : *this;
  }

  /// The type in which passes that record gradients multiply. Inputs, outputs and gradients keep their own.
  void train_in(at::ScalarType type) { training_type_ = type; }

  /// Promises that the weight stays zero outside the mask, and needs no gradient there. If few are kept, those passes
  /// then skip the zeros, in float32.
  void train_only(const at::Tensor& mask);
  /// Makes the passes that record gradients read the mask's entries from the vector `values`. An undefined mask undoes
  /// it.
  void keep_only(const at::Tensor& mask, const at::Tensor& values);
  /// The tensor that is trained: the vector given to keep_only, or else the weight.
  [[nodiscard]] const at::Tensor& trained() const { return values_.defined() ? values_ : weight_; }

  /// Whether `grouped` can take these layers of one shape, on a device.
  static bool can_group(std::span<const Linear* const> layers, c10::Device device);
  /// Applies each layer to its own run of rows, as ops::grouped_linear does.
  static at::Tensor grouped(std::span<const Linear* const> layers, const at::Tensor& x, const at::Tensor& ends);

  [[nodiscard]] const ops::PanelMatrix* panels() const { return panels_ ? &*panels_ : nullptr; }
  /// Its weights as a device's kernels take them, if they can.
  [[nodiscard]] std::optional<ops::DeviceMatrix> device_matrix() const {
    return device_matrix_ ? device_matrix_ : ops::DeviceMatrix::viewing(weight_);
  }
  [[nodiscard]] const at::Tensor& weight() const { return weight_; }
  [[nodiscard]] const at::Tensor& bias() const { return bias_; }

  /// If set, it gets the input and the output of each call.
  std::function<void(const at::Tensor&, const at::Tensor&)> tap;

 private:
  struct Adapter {
    at::Tensor down, up;
    double scale = 1;
    bool masked = false;
    double dropout = 0;
  };

  [[nodiscard]] at::Tensor unadapted(const at::Tensor& x, const at::Tensor& bias) const;

  Adapter adapter_;
  at::Tensor weight_;
  at::Tensor bias_;
  std::optional<ops::PanelMatrix> panels_;
  std::optional<ops::DeviceMatrix> device_matrix_;
  at::ScalarType training_type_ = at::kFloat;
  std::optional<SparsePattern> pattern_;
  at::Tensor values_, kept_;  // Its values, or else their flat indices in the weight.
  mutable std::optional<ops::RightFactor> packed_;
  mutable int64_t packed_version_ = 0;
};

using ops::Norm;

}  // namespace palmette::nn

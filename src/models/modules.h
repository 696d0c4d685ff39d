#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "ops/right_factor.h"

namespace palmette::models {

class Linear {
 public:
  /// `weight` is [out, in]; `bias` may be undefined.
  Linear(at::Tensor weight, at::Tensor bias) : weight_(std::move(weight)), bias_(std::move(bias)) {}

  /// x is [rows, in]. Without gradients the packed weight is kept until the weight changes.
  at::Tensor operator()(const at::Tensor& x) const;

  /// Keeps only the weight packed for a few rows, which halves the memory. The layer can then only be run.
  void freeze();

  /// The type in which passes that record gradients multiply. Inputs, outputs and gradients keep their own.
  void train_in(at::ScalarType type) { training_type_ = type; }

  [[nodiscard]] const at::Tensor& weight() const { return weight_; }
  [[nodiscard]] const at::Tensor& bias() const { return bias_; }

 private:
  at::Tensor weight_;
  at::Tensor bias_;
  at::ScalarType training_type_ = at::kFloat;
  mutable std::optional<ops::RightFactor> packed_;
  mutable int64_t packed_version_ = 0;
};

/// LayerNorm or RMSNorm over the last dimension. Either tensor may be undefined.
struct Norm {
  at::Tensor weight;
  at::Tensor bias;
  bool rms = false;
  double epsilon = 0;

  at::Tensor operator()(const at::Tensor& x) const;
};

}  // namespace palmette::models

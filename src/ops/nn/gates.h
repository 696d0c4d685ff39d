// The activations that the kernels have, in the form in which they take them.
#pragma once

#include <numbers>

#include "backend/cpu/exponential.h"
#include "ops/nn/layers.h"

namespace palmette::ops {

constexpr bool is_gate(Activation activation) {
  return activation != Activation::kRelu && activation != Activation::kGelu;
}

constexpr kernels::Gate gate_of(Activation activation) {
  if (activation == Activation::kReluSquared) return {.linear = 0, .cubic = 0};
  if (activation == Activation::kSilu) return {.linear = 1, .cubic = 0};
  // (1 + tanh u) / 2 = sigmoid(2 u), and GELU has u = sqrt(2 / pi) (x + 0.044715 x^3).
  constexpr float kSlope = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  return {.linear = kSlope, .cubic = 0.044715F * kSlope};
}

}  // namespace palmette::ops

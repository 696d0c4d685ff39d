// Loops built on the exponential: softmax and the smooth activations.
#pragma once

#include <cstdint>

namespace palmette::kernels {

struct ExpSum {
  float max;
  float sum;
};

/// x <- exp(x - max x). Returns the maximum and the sum of the results.
ExpSum exponentiate(float* x, int64_t size);

/// Given what exponentiate left in `x` and its sum: x <- the softmax p, and gradient <- p (gradient - p . gradient).
void softmax_backward(float* x, float sum, float* gradient, int64_t size);

/// f(x) = x sigmoid(linear x + cubic x^3), which covers SiLU and the tanh form of GELU.
struct SigmoidGate {
  float linear;
  float cubic;
};

/// out = f(x). The arrays may be the same.
void gate(SigmoidGate f, const float* x, float* out, int64_t size);

/// out = gradient f'(x).
void gate_backward(SigmoidGate f, const float* x, const float* gradient, float* out, int64_t size);

}  // namespace palmette::kernels

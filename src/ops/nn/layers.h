// The operations of a transformer. Each takes its ATen twin where no kernel applies, and is differentiable once unless
// noted.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

namespace palmette::ops {

enum class Activation : uint8_t { kRelu, kGelu, kGeluTanh, kSilu, kReluSquared };

/// f(x), times `up` if that is defined. May overwrite `x` when it needs no gradient.
at::Tensor activate(const at::Tensor& x, Activation activation, const at::Tensor& up = {});
at::Tensor activate_reference(const at::Tensor& x, Activation activation, const at::Tensor& up = {});

/// The same for one row, in place. `up` may be null.
void activate_row(std::span<float> x, Activation activation, const float* up);

/// RMSNorm over the last dimension. The twin is at::rms_norm.
at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon);

/// LayerNorm or RMSNorm over the last dimension. Either tensor may be undefined.
struct Norm {
  at::Tensor weight;
  at::Tensor bias;
  bool rms = false;
  double epsilon = 0;
  bool from_one = false;  ///< It multiplies by 1 + weight.

  /// The same norm, with a weight that is the whole factor.
  [[nodiscard]] Norm plain() const { return {from_one ? weight.add(1) : weight, bias, rms, epsilon}; }
  at::Tensor operator()(const at::Tensor& x) const;
};

/// x + delta in the shape and type of x, or x if `delta` is undefined. It may overwrite `delta`.
at::Tensor add_residual(const at::Tensor& x, const at::Tensor& delta);

struct Normalised {
  at::Tensor sum;
  at::Tensor normalised;
};

/// Returns add_residual(x, delta), and that sum normalised in `type`.
Normalised add_and_normalise(const at::Tensor& x, const at::Tensor& delta, const Norm& norm, at::ScalarType type);
Normalised add_and_normalise_reference(const at::Tensor& x, const at::Tensor& delta, const Norm& norm,
                                       at::ScalarType type);

/// x cosine + (x with the halves of its last dimension exchanged) sine, for x [batch, positions, heads, width] and
/// contiguous factors [positions, 1, width].
at::Tensor rotate(const at::Tensor& x, const at::Tensor& cosine, const at::Tensor& sine);
at::Tensor rotate_reference(const at::Tensor& x, const at::Tensor& cosine, const at::Tensor& sine);

/// Returns cap tanh(x / cap), or x if the cap is 0.
at::Tensor soft_capped(const at::Tensor& x, double cap);

/// Zeroes the share `rate` of the entries of x [rows, width], and scales up the rest. The choice is a hash of each
/// row's number and sum, and of a scalar `salt` if that is defined. So it needs no state, and a pass that is
/// recomputed, replayed or resumed makes the same one.
at::Tensor dropout(const at::Tensor& x, double rate, const at::Tensor& salt = {});

/// log sum exp of each row; overwrites `x` and is not differentiable. The twin is at::logsumexp.
at::Tensor log_sum_exp(const at::Tensor& x);

}  // namespace palmette::ops

#pragma once

#include <ATen/core/Tensor.h>

#include "domains/language/model/config.h"
#include "io/json.h"

namespace palmette::language {

/// Where a family reads RoPE's settings in a way of its own.
struct RotaryReading {
  bool turns_a_part = false;  ///< It takes partial_rotary_factor.
  bool yarn_is_longrope = false;
};

/// Adds a RoPE from either style of config.json, and gives it to every block. LongRoPE changes its frequencies, and so
/// every key, once a text outgrows the context of pretraining. So it shortens the config's context to that.
void add_rotary(const io::Json& json, DecoderConfig& config, RotaryReading reading = {});

/// Its frequencies, as a tensor there.
at::Tensor frequencies_on(at::Device device, const Rotary& rotary);

/// RoPE at some positions.
class Rotation {
 public:
  /// The positions are on the device of the tensors to rotate.
  Rotation(const Rotary& rotary, const at::Tensor& positions);

  /// Rotates x [batch, positions, heads, width].
  at::Tensor operator()(const at::Tensor& x) const;

  [[nodiscard]] const at::Tensor& cosine() const { return cosine_; }
  [[nodiscard]] const at::Tensor& signed_sine() const { return signed_sine_; }

 private:
  at::Tensor cosine_;
  at::Tensor signed_sine_;
};

}  // namespace palmette::language

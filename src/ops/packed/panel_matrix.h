// A layer's weight as packed models store it and decoding reads it. docs/guides/packing.md gives the layout.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include <optional>
#include <string>
#include "backend/cpu/panels.h"

namespace palmette::ops {

class PanelMatrix {
 public:
  /// The stored tensors, contiguous and on the CPU. Those that do not apply are undefined.
  struct Parts {
    int64_t outputs = 0;
    int64_t inputs = 0;
    at::Tensor values;          ///< float32, float16, bfloat16, int8, or uint8 for codes.
    at::Tensor masks;           ///< If sparse: uint8 [panels, inputs, 8].
    at::Tensor offsets;         ///< If sparse: int64 [panels + 1], into `values`.
    at::Tensor negative_zeros;  ///< Like `masks`, if some of the zeros that they leave out have a sign.
    at::Tensor scales;          ///< For int8: bfloat16 [panels, groups, 64].
    int64_t group = 0;          ///< For int8 and codes: inputs that share a scale.
    at::Tensor steps, levels, input_scales, leading;  ///< Only for codes, whose shapes coded_panels.h has.
  };

  struct Size {
    int64_t stored;  ///< The weights that are stored.
    int64_t bytes;
  };

  /// Refuses parts that disagree, so that no later read leaves them.
  explicit PanelMatrix(Parts parts);

  /// Packs a finite floating-point [outputs, inputs] on the CPU. Its zeros are left out if that takes less memory.
  /// `input_sizes` [inputs], if known, lets int8 round the weights of large inputs more closely.
  static PanelMatrix pack(const at::Tensor& weight, at::ScalarType type, const at::Tensor& input_sizes = {});

  /// The outputs [begin, end), as [count, inputs] in the stored type, or in float32 from int8 and codes.
  [[nodiscard]] at::Tensor unpack(int64_t begin = 0, int64_t end = INT64_MAX) const;

  /// The same rows as they are stored, without the scales of int8. It has no codes.
  [[nodiscard]] at::Tensor stored_rows(int64_t begin, int64_t end) const;
  /// The scales of those rows of int8, as [count, groups].
  [[nodiscard]] at::Tensor row_scales(int64_t begin, int64_t end) const;

  [[nodiscard]] const Parts& parts() const { return parts_; }
  [[nodiscard]] bool is_coded() const { return parts_.values.scalar_type() == at::kByte; }
  [[nodiscard]] int64_t panels() const;
  [[nodiscard]] kernels::Panel panel(int64_t index) const;
  [[nodiscard]] Size size() const;
  /// The share of the weights that the masks keep, or kept.
  [[nodiscard]] double density() const;

  /// Itself, or a copy with its zeros written out on a processor that is slower to skip them than to read them.
  [[nodiscard]] PanelMatrix for_decoding() const;
  [[nodiscard]] int64_t decoding_bytes() const;

 private:
  void check_masks() const;
  [[nodiscard]] bool decodes_faster_spread() const;

  Parts parts_;
  int64_t spread_zeros_ = 0;
};

/// Refuses a part that is missing, or has another type or shape.
void require_part(const char* name, const at::Tensor& part, at::ScalarType type, at::IntArrayRef shape);

/// int8 weights [outputs, inputs] without masks, and their scales [outputs, inputs / group].
PanelMatrix pack_int8(const at::Tensor& values, const at::Tensor& scales, int64_t group);

/// Whether a contiguous CPU tensor of a type that a PanelMatrix stores has no NaN or infinity.
bool all_finite(const at::Tensor& values);

/// The type that --weights names; nothing if it is empty.
std::optional<at::ScalarType> weight_type(const std::string& name);

}  // namespace palmette::ops

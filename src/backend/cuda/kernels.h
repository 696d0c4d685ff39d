// The kernels for GPUs: what each one takes, and the table through which they are called. It needs neither CUDA's
// headers nor torch's. Unless a kernel says otherwise, its numbers may be of any Type, and it computes in float32.
#pragma once

#include <cstdint>

#include "backend/cpu/elementwise.h"

namespace palmette::gpu {

enum class Type : uint8_t { kFloat32, kBFloat16, kFloat16, kInt8, kOther };

/// Contiguous memory of a device, which starts at a multiple of kAlignment. An optional one has no data.
struct Buffer {
  void* data = nullptr;
  int64_t bytes = 0;
  Type type = Type::kOther;
};

inline constexpr int64_t kAlignment = 16;
inline constexpr int kWarp = 32;
inline constexpr int kQuad = 4;  ///< The numbers that a thread reads at once.

/// Where a kernel is launched.
struct Queue {
  int device;
  void* stream;
};

/// LayerNorm or RMSNorm of the rows of x + delta. The width is a multiple of kQuad.
struct Norm {
  Buffer x, delta, weight, bias;  ///< All but x are optional.
  Buffer sum;                     ///< Gets x + delta, if there is a delta.
  Buffer out;
  Buffer statistics;  ///< Gets each row's mean and inverse deviation, in float32.
  int64_t rows, width;
  float epsilon;
  bool centred;  ///< LayerNorm.
};

/// The gradients of a Norm.
struct NormBackward {
  Buffer sum, weight, statistics, out_gradient;
  Buffer sum_gradient;                ///< Optional. It is added to the gradient through the norm.
  Buffer x_gradient, delta_gradient;  ///< The same values in two types. The second is optional.
  Buffer partials;                    ///< float32 [parts, 2, width]: terms of the weight's gradient, and the bias's.
  int64_t rows, width, parts;
  bool centred;
};

/// x cosine + (x with the halves of each head exchanged) sine, for x [tokens, heads, width] and factors [positions,
/// width]. Half the width is a multiple of kQuad.
struct Rotation {
  Buffer x, cosine, sine, out;
  int64_t tokens, positions, heads, width;
  bool transposed;  ///< For the gradient.
};

/// f(x) up, with f(x) = x sigmoid(linear x + cubic x^3), or the square of ReLU if `linear` is zero. With an
/// `out_gradient`, `out` gets the gradient of x. The size is a multiple of kQuad.
struct Gate {
  Buffer x, up;  ///< `up` is optional.
  Buffer out_gradient, out, up_gradient;
  int64_t size;
  float linear, cubic;
};

/// Each row's cross-entropy, for logits [rows, stride] that become their own gradient. A row whose target is negative
/// gets zeros, and one whose target is no class NaN. The stride is a multiple of kQuad.
struct SoftmaxLoss {
  Buffer logits;
  Buffer targets;  ///< int64.
  Buffer losses;
  int64_t rows, classes, stride;
};

/// kernels::adamw. Its buffers need not be aligned.
struct AdamW {
  palmette::kernels::AdamWStep step;
  Buffer gradient, first, second, weight;
  int64_t size;
};

/// Marks the `keep` largest magnitudes in each run of `group` floats. On ties the first wins.
struct Selection {
  static constexpr int64_t kLongestRanked = 64;  ///< Longer groups take histograms.
  static constexpr int64_t kSlice = 16384;       ///< The entries that one block takes.
  static constexpr int kPasses = 4, kBins = 256;

  Buffer x, mask;
  Buffer counts;  ///< For histograms: int32 zeros, [groups, kPasses kBins + slices].
  int64_t groups, group, keep;
};

/// kernels::compensate_row for the rows of a float32 weight [rows, size].
struct Compensation {
  static constexpr int64_t kWidest = 256;

  Buffer upper, scale, weight, mask;
  int64_t rows, size, group, keep;
};

/// kernels::swap_row for the rows of a float32 weight [rows, size].
struct Swaps {
  static constexpr int64_t kWorkFloats = 3;  ///< For each column of a row.

  Buffer gram, diagonal, reach, weight, correlation, mask, tolerance;
  Buffer max_swaps, counts;  ///< int64.
  Buffer work;               ///< Only for rows whose work is more than shared memory holds.
  int64_t rows, size, group;
};

/// kernels::RoundedGroup, in float32.
struct GroupRounding {
  static constexpr int64_t kLongest = 128;

  Buffer levels, feedback, costs, weights, kept, scales, offsets, rounded, chosen;
  int64_t inputs, outputs, trials, level_count;
};

/// A matrix in the layout of kernels::Panel, where its values may be dense and its scales are for int8 alone. Or else
/// it has codes without masks, in the layout of kernels::CodedStrip.
struct Panels {
  static constexpr int64_t kWidth = 64;
  static constexpr int64_t kSplit = 256;  ///< The inputs that one block takes.

  Buffer values, masks, scales;
  Buffer starts;  ///< With masks: int64 [panels, runs], the first value of each run of kWarp inputs.
  int64_t outputs, inputs;
  int64_t group;                       ///< A multiple of kWarp.
  Buffer steps, levels, input_scales;  ///< For codes. Without input scales, the inputs are not rotated.
  int bits = 0;                        ///< Of the codes, if it has them.
  Buffer leading;                      ///< Codes of 6 bits for the first outputs, which `values` then lacks.
  int64_t leading_outputs = 0;         ///< A multiple of kWidth.
};

/// x W^T + bias for a few rows, without unpacking W.
struct PanelProduct {
  static constexpr int64_t kMostRows = 8;

  Panels weight;
  Buffer x, bias, out;
  Buffer partials;  ///< float32 [splits, rows, outputs].
  int64_t rows;
};

/// The same for codes and some more rows, which are rounded to 8 bits and multiplied in integers, as on a CPU.
struct CodedProduct {
  /// Expanding a weight moves about 4.5 bytes, which by an H100's nominal rates take as long as 90 such products.
  static constexpr int64_t kMostRows = 64;

  Panels weight;
  Buffer x, bias, out;
  Buffer bytes, steps;  ///< Room for the rounded inputs: int8 [rows, groups, 64] and float32 [rows, groups].
  int64_t rows;
};

/// Each row of x times the transpose of a matrix of its own choice.
struct RoutedProduct {
  Buffer matrices;  ///< Panels, all of one shape.
  Buffer chosen;    ///< int64 [rows].
  Buffer x, out;
  Buffer partials;  ///< As in PanelProduct.
  int64_t rows, outputs, inputs;
};

/// Writes W^T, as [inputs, outputs]. Codes are written for all their padded inputs, and without their rotation.
struct PanelExpansion {
  Panels weight;
  Buffer out;
};

struct Kernels {
  /// The most shared memory that a block can have on a device.
  int64_t (*shared_bytes)(int device);
  void (*norm)(const Queue&, const Norm&);
  void (*norm_backward)(const Queue&, const NormBackward&);
  void (*rotate)(const Queue&, const Rotation&);
  void (*gate)(const Queue&, const Gate&);
  void (*softmax_loss)(const Queue&, const SoftmaxLoss&);
  void (*adamw)(const Queue&, const AdamW&);
  void (*select)(const Queue&, const Selection&);
  void (*compensate)(const Queue&, const Compensation&);
  void (*swap)(const Queue&, const Swaps&);
  void (*round_group)(const Queue&, const GroupRounding&);
  void (*multiply_panels)(const Queue&, const PanelProduct&);
  void (*multiply_codes)(const Queue&, const CodedProduct&);
  void (*multiply_routed)(const Queue&, const RoutedProduct&);
  void (*expand_panels)(const Queue&, const PanelExpansion&);
};

/// The shape of a launch. `threads` is a multiple of kWarp.
struct Grid {
  int64_t across;
  int64_t down = 1;
  int threads = 256;
  int64_t shared_bytes = 0;
};

/// The table of the library that holds the kernels.
const Kernels& kernels();

}  // namespace palmette::gpu

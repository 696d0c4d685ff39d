// The kernels for GPUs: what each one takes, and the table through which they are called. It needs neither CUDA's
// headers nor torch's. Unless a kernel says otherwise, its numbers may be of any Type, and it computes in float32.
#pragma once

#include <algorithm>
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

/// A layer's weights, by output.
struct Matrix {
  enum class Form : uint8_t {
    kDense,   ///< `values` is [outputs, inputs], with each row padded to a multiple of kAlignment.
    kSparse,  ///< Each row is some Packets. `values` is [parts of kAlignment bytes, packets, that part of the values].
    kCodes    ///< As kernels::CodedStrip has them, without masks.
  };

  /// Each kind has a kernel of its own.
  static constexpr int kKinds = 9;
  [[nodiscard]] constexpr int kind() const {
    return 4 * static_cast<int>(form) + (form == Form::kCodes ? 0 : static_cast<int>(values.type));
  }

  Form form;
  int outputs, inputs;  ///< The inputs are a multiple of kQuad.
  Buffer values;
  Buffer scales;       ///< bfloat16. For int8 values, [outputs, groups]. For codes, one for each output.
  int group_bits = 0;  ///< For int8 values, the logarithm of the inputs that share a scale. It is at least 8 if sparse.
  Buffer gaps;         ///< Each packet's two words.
  Buffer starts;       ///< int32 [outputs + 1]: each row's first packet.
  Buffer steps, levels, input_scales;  ///< For codes. Without input scales, the inputs are not rotated.
  int bits = 0;                        ///< Of the codes.
  Buffer leading;                      ///< Codes of 6 bits for the first outputs, which `values` then lacks.
  int leading_outputs = 0;
};

/// Sixteen values of a sparse row, and where they are. A row is walked in steps of kWarp inputs, modulo a cycle of one
/// more than a multiple of kWarp. So a packet's inputs lie in one or two banks of shared memory, and lanes whose
/// packets are far apart in the walk read from different banks.
///
/// The low six bits of each byte of two words give the steps to each value, less one: to four values in the bits 0 to 2
/// of a word's bytes, and to the next four in the bits 3 to 5. A zero bridges a longer gap. The bytes' top bits give
/// the input from which the packet starts, lowest first.
struct Packet {
  static constexpr int kValues = 16, kLongestGap = 8;

  static constexpr int cycle(int inputs) {
    return (std::max(inputs, kLongestGap * kWarp) + kWarp - 1) / kWarp * kWarp + 1;
  }
  /// A warp reads a row's packets in turns of equal length. This is how many lanes take one in each.
  static constexpr int lanes(int packets) {
    const int turns = std::max(1, (packets + kWarp - 1) / kWarp);
    return (packets + turns - 1) / turns;
  }
};

/// out = onto + scale (f(x) W^T + bias) for a few rows, without unpacking W. The outputs of up to three layers follow
/// one another. The biases, the norm and `onto` are in float32. No kernel just before may have written the weights.
/// Each row reads the weights for itself, and rounds f(x) to 8 bits for codes, as a CPU does.
struct RowProduct {
  static constexpr int kMostLayers = 3, kMostWarps = 16;
  /// Expanding a matrix for cuBLAS moves about as many bytes as so many rows read.
  static constexpr int64_t kMostRows = 4;

  /// What f is.
  enum class Entry : uint8_t {
    kAsItIs,
    kRmsNorm,
    kLayerNorm,
    kActivation,  ///< As in Gate.
    kGate         ///< The same, for rows of x that have `up` in their second half.
  };

  /// The inputs that a block holds, with their padding.
  static constexpr int width(int inputs) { return (Packet::cycle(inputs) + 127) / 128 * 128; }
  /// A block's shared memory has a few sums, then the inputs as floats with an eighth of padding, and then spare room.
  /// That holds the inputs as bytes and their steps, or the scales of its sparse rows.
  static constexpr int kInputsAt = 2048;
  static constexpr int spare_at(int inputs) { return kInputsAt + width(inputs) / 8 * 9 * 4; }
  static constexpr int spare_bytes(int inputs) { return std::max(width(inputs) / 8 * 9, 8192); }
  static constexpr int64_t shared_bytes(int inputs) { return spare_at(inputs) + spare_bytes(inputs); }

  Matrix layers[kMostLayers];  // NOLINT(modernize-avoid-c-arrays)
  Buffer biases[kMostLayers];  // NOLINT(modernize-avoid-c-arrays)
  int layer_count = 1;
  /// Optional: some of Matrix, shaped like the only layer, and the int64 number of each row's.
  Buffer choices, chosen;
  uint32_t chosen_kinds = 0;  ///< A bit for the kind of each of those.
  Buffer x, out, onto;        ///< `onto` is optional, and may be `out`.
  int64_t rows = 1;
  float scale = 1;
  Entry entry = Entry::kAsItIs;
  Buffer norm_weight, norm_bias;
  float epsilon = 0, linear = 0, cubic = 0;
};

/// x W^T + bias for codes and more rows, which are rounded to 8 bits and share each reading of the weights.
struct CodedProduct {
  /// An estimate of the rows from which expanding the matrix for cuBLAS is faster.
  static constexpr int64_t kMostRows = 64;

  static constexpr int64_t padded(int64_t rows) { return rows <= 16 ? (rows + 7) / 8 * 8 : (rows + 31) / 32 * 32; }

  Matrix weight;
  Buffer x, bias, out;
  /// Room for the rounded inputs: int8 [groups, padded rows, 64] and float32 [groups, padded rows].
  Buffer bytes, steps;
  int64_t rows;
};

/// Writes W as [outputs, its inputs padded to a multiple of 64]. Codes are written without their rotation.
struct Expansion {
  Matrix weight;
  Buffer out;
};

/// Attention for one more token of each of some sequences. It turns the token's query and key by RoPE, and adds its key
/// and value to the cache. The width is a multiple of 8.
struct NextAttention {
  static constexpr int kMostCaches = 16, kWidest = 256;

  struct Cache {
    Buffer keys, values;  ///< [its rows, key heads, capacity, width]
    int capacity, end_row;
  };
  /// [rows, heads, width], of which only the rows may lie apart. It need not be aligned.
  struct Heads {
    Buffer values;
    int64_t stride;
  };

  Cache caches[kMostCaches];  // NOLINT(modernize-avoid-c-arrays)
  Heads q, k, v;
  Buffer positions;    ///< int64 [rows]. They are uploaded, not written by the kernel before.
  Buffer frequencies;  ///< Optional. They turn the first channels.
  Buffer out;
  Buffer partials;  ///< If the keys are split: float32 [rows, heads, splits, width + 2].
  int rows, heads, key_heads, width, splits;
  int64_t window;
  float scale, cap, rotary_scale;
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
  void (*multiply_rows)(const Queue&, const RowProduct&);
  void (*multiply_codes)(const Queue&, const CodedProduct&);
  void (*expand)(const Queue&, const Expansion&);
  void (*attend_next)(const Queue&, const NextAttention&);
};

/// The shape of a launch. `threads` is a multiple of kWarp.
struct Grid {
  int64_t across;
  int64_t down = 1;
  int threads = 256;
  int64_t shared_bytes = 0;
  bool early = false;  ///< It may start while the kernel before it runs, and so calls wait_for_previous.
};

/// The table of the library that holds the kernels.
const Kernels& kernels();

}  // namespace palmette::gpu

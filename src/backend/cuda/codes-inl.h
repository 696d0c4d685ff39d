// Reading codes, and their product in integers with the rows of a short prompt.
#pragma once

#include "backend/cuda/loops-inl.h"

namespace palmette::gpu {
namespace {

/// One panel's codes. A word of a plane has some bits of four inputs' codes. An output past the last reads as the last.
class CodedPanel {
 public:
  static constexpr int kGroup = 2 * kWarp, kStrip = 16, kPlaneWords = kGroup * kStrip / 32;

  PALMETTE_DEVICE CodedPanel(const Panels& w, int64_t panel)
      : groups((w.inputs + kGroup - 1) / kGroup),
        w_(w),
        leads_(panel * Panels::kWidth < w.leading_outputs),
        bits_(leads_ ? 6 : w.bits),
        table_{element<uint64_t>(w.levels, 0), element<uint64_t>(w.levels, 1)} {}

  [[nodiscard]] PALMETTE_DEVICE float scale_of(int64_t output, int64_t group) const {
    const int64_t own = Least()(output, w_.outputs - 1);
    return load(w_.scales, own) * load(w_.steps, (own / kStrip * groups + group) * kStrip + own % kStrip);
  }

  /// An output's codes of one line, a byte for each.
  [[nodiscard]] PALMETTE_DEVICE uint32_t four_codes(int64_t output, int64_t group, int line) const {
    const int64_t own = Least()(output, w_.outputs - 1) - (leads_ ? 0 : w_.leading_outputs);
    const auto plane = [&](int64_t first, int width) {
      const int64_t word = ((own / kStrip * groups + group) * bits_ + first) * kPlaneWords +
                           int64_t{line * width / 8} * kStrip + own % kStrip;
      return element<uint32_t>(leads_ ? w_.leading : w_.values, word) >> line * width % 8 &
             0x01010101U * ((1U << width) - 1);
    };
    const int low = bits_ < 4 ? 2 : 4;
    return bits_ > low ? plane(0, low) | plane(low, bits_ - low) << low : plane(0, low);
  }

  [[nodiscard]] PALMETTE_DEVICE int level_of(uint32_t code) const {
    if (bits_ > 4) return static_cast<int>(code) - (1 << (bits_ - 1));
    return static_cast<int8_t>((code < 8 ? table_[0] : table_[1]) >> 8 * (code % 8));
  }

  /// Their levels, as signed bytes.
  [[nodiscard]] PALMETTE_DEVICE uint32_t four_levels(int64_t output, int64_t group, int line) const {
    const uint32_t codes = four_codes(output, group, line);
    uint32_t levels = 0;
    for (int i = 0; i < 4; ++i) levels |= (static_cast<uint32_t>(level_of(codes >> 8 * i & 0xFF)) & 0xFF) << 8 * i;
    return levels;
  }

  int64_t groups;

 private:
  const Panels& w_;
  bool leads_;
  int bits_;
  uint64_t table_[2];
};

/// One input of the row at `start`, as the codes take it. The lanes of a warp take half of a group, which they rotate:
/// first across the halves, and then among themselves.
PALMETTE_DEVICE float rotated_input(const Panels& w, const Buffer& x, int64_t start, int64_t own) {
  const auto input = [&](int64_t i) {
    return i < w.inputs ? load(x, start + i) * (given(w.input_scales) ? element<float>(w.input_scales, i) : 1) : 0;
  };
  float value = input(own);
  if (!given(w.input_scales)) return value;
  value = input(own ^ kWarp) + ((own & kWarp) != 0 ? -value : value);
  for (int span = 1; span < kWarp; span *= 2)
    value = shuffle(value, lane_index() ^ span) + ((lane_index() & span) != 0 ? -value : value);
  return value / 8;
}

/// A warp rounds one group of one row to bytes. As integers, NaN is the largest magnitude, and so reaches the step.
PALMETTE_KERNEL void code_inputs_kernel(CodedProduct p) {
  constexpr int kGroup = CodedPanel::kGroup;
  const int64_t groups = (p.weight.inputs + kGroup - 1) / kGroup, place = global_index() / kWarp;
  if (place >= p.rows * groups) return;
  const int64_t start = place / groups * p.weight.inputs, own = place % groups * kGroup + lane_index();
  const float low = rotated_input(p.weight, p.x, start, own), high = rotated_input(p.weight, p.x, start, own + kWarp);
  const uint32_t bits = Most()(bits_of(fabsf(low)), bits_of(fabsf(high)));
  const float largest = float_of(Most()(over_warp(bits, Most()), bits_of(0x1p-100F)));
  const auto rounded = [&](float x) { return static_cast<int8_t>(rintf(fminf(x * (127 / largest), 127))); };
  element<int8_t>(p.bytes, place * kGroup + lane_index()) = rounded(low);
  element<int8_t>(p.bytes, place * kGroup + lane_index() + kWarp) = rounded(high);
  if (lane_index() == 0) element<float>(p.steps, place) = largest / 127;
}

constexpr int kCodedRows = 16, kCodedWarps = 8;

/// The rounded inputs of four lines, which one load brings.
struct alignas(kAlignment) FourLines {
  uint32_t words[4];
};

/// A block multiplies one panel by some rows. Its warps share out the groups, and each lane has two outputs.
PALMETTE_KERNEL void multiply_codes_kernel(CodedProduct p) {
  const CodedPanel codes(p.weight, block_across());
  const int64_t first = block_down() * kCodedRows, output = block_across() * Panels::kWidth + lane_index();
  const auto place_of = [&](int row, int64_t group) { return Least()(first + row, p.rows - 1) * codes.groups + group; };
  float sums[2][kCodedRows] = {};
  for (int64_t group = warp_index(); group < codes.groups; group += kCodedWarps) {
    int products[2][kCodedRows] = {};
    for (int quarter = 0; quarter < 4; ++quarter) {
      uint32_t levels[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        levels[i / 4][i % 4] = codes.four_levels(output + int64_t{i / 4} * kWarp, group, 4 * quarter + i % 4);
#pragma unroll
      for (int row = 0; row < kCodedRows; ++row) {
        const FourLines x = element<FourLines>(p.bytes, 4 * place_of(row, group) + quarter);
#pragma unroll
        for (int i = 0; i < 8; ++i)
          products[i / 4][row] = dot_of_bytes(levels[i / 4][i % 4], x.words[i % 4], products[i / 4][row]);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float scale = codes.scale_of(output + int64_t{half} * kWarp, group);
#pragma unroll
      for (int row = 0; row < kCodedRows; ++row)
        sums[half][row] +=
            static_cast<float>(products[half][row]) * scale * element<float>(p.steps, place_of(row, group));
    }
  }
  float* const shared = shared_memory<float>();
#pragma unroll
  for (int i = 0; i < 2 * kCodedRows; ++i)
    shared[(warp_index() * 2 * kCodedRows + i) * kWarp + lane_index()] = sums[i % 2][i / 2];
  sync_block();
  for (int64_t i = thread_index(); i < kCodedRows * Panels::kWidth; i += thread_count()) {
    const int64_t row = first + i / Panels::kWidth, own = block_across() * Panels::kWidth + i % Panels::kWidth;
    if (row >= p.rows || own >= p.weight.outputs) continue;
    float sum = given(p.bias) ? load(p.bias, own) : 0;
    for (int64_t warp = 0; warp < kCodedWarps; ++warp) sum += shared[warp * kCodedRows * Panels::kWidth + i];
    store(p.out, row * p.weight.outputs + own, sum);
  }
}

void multiply_codes(const Queue& queue, const CodedProduct& p) {
  launch(code_inputs_kernel, queue, {divide_up(p.rows * divide_up(p.weight.inputs, CodedPanel::kGroup) * kWarp, 256)},
         p);
  launch(multiply_codes_kernel, queue,
         {divide_up(p.weight.outputs, Panels::kWidth), divide_up(p.rows, kCodedRows), kCodedWarps * kWarp,
          Panels::kWidth * kCodedWarps * kCodedRows * int64_t{sizeof(float)}},
         p);
}

}  // namespace
}  // namespace palmette::gpu

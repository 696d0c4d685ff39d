// Codes, multiplied in integers on the tensor cores. A tile of the file, which is a group of a strip, is two of their
// left operands as it lies: lane 4 g + t has the outputs 2 g and 2 g + 1, and the sixteen inputs from 16 t.
#pragma once

#include "backend/cuda/loops-inl.h"

namespace palmette::gpu {
namespace {

constexpr int kGroup = 64, kStrip = 16, kLeadingBits = 6;
constexpr int kPlaneBytes = kGroup * kStrip / 8;  ///< One bit of each code of a tile.

constexpr int groups_of(const Matrix& w) { return (w.inputs + kGroup - 1) / kGroup; }
constexpr int strips_of(const Matrix& w) { return (w.outputs + kStrip - 1) / kStrip; }

/// Where a strip's codes are.
struct Strip {
  PALMETTE_DEVICE Strip(const Matrix& w, int strip)
      : codes(strip * kStrip < w.leading_outputs ? w.leading : w.values),
        steps(w.steps),
        bits(strip * kStrip < w.leading_outputs ? kLeadingBits : w.bits),
        first_tile(groups_of(w) * (strip * kStrip < w.leading_outputs ? strip : strip - w.leading_outputs / kStrip)),
        first_steps(groups_of(w) * strip) {}

  /// Calls `work` with the codes' bits as its template argument.
  template <class Work>
  PALMETTE_DEVICE void with_bits(Work work) const {
    if (bits == 2) return work.template operator()<2>();
    if (bits == 3) return work.template operator()<3>();
    if (bits == 4) return work.template operator()<4>();
    if (bits == 5) return work.template operator()<5>();
    work.template operator()<kLeadingBits>();
  }

  Buffer codes, steps;
  int bits;
  int first_tile, first_steps;
};

/// A lane's part of a tile. A word of a plane has some bits of the codes of a few lines, each of four inputs.
template <int kBits>
class Tile {
 public:
  Tile() = default;

  PALMETTE_DEVICE Tile(const Strip& strip, int group)
      : steps_(element<uint16_t>(strip.steps, (strip.first_steps + group) * (kStrip / 2) + lane_index() / 4)) {
    const auto words = [&](int row) {
      return element<Pair<uint32_t>>(strip.codes,
                                     ((strip.first_tile + group) * 2 * kBits + row) * (kStrip / 2) + lane_index() / 4);
    };
    for (int i = 0; i < kLow / 2; ++i) low_[i] = words(lane_index() % 4 * (kLow / 2) + i);
    if (kHigh > 0) high_ = words(2 * kLow + lane_index() % 4 * kHigh / 2);
  }

  [[nodiscard]] PALMETTE_DEVICE float step(int output) const { return static_cast<int8_t>(steps_ >> 8 * output); }

  /// The levels of one of the lane's two outputs and four lines, as signed bytes.
  [[nodiscard]] PALMETTE_DEVICE uint32_t levels(const Chunk& table, int output, int line) const {
    constexpr uint32_t kEach = 0x01010101;
    uint32_t codes = low_[line * kLow / 8].of[output] >> line * kLow % 8 & kEach * ((1 << kLow) - 1);
    if (kHigh > 0)
      codes |= (high_.of[output] >> (lane_index() % 4 * 4 + line) * kHigh % 8 & kEach * ((1 << kHigh) - 1)) << kLow;
    if (kBits > 4) return (codes + kEach * (128 - (1 << (kBits - 1)))) ^ kEach * 128;
    const uint32_t nibbles = chosen_bytes(codes | codes >> 4, 0, 0x20);
    const uint32_t first = chosen_bytes(table.words[0], table.words[1], nibbles);
    if (kBits < 4) return first;
    return chosen_bytes(first, chosen_bytes(table.words[2], table.words[3], nibbles), 0x3210 | (nibbles >> 1 & 0x4444));
  }

  /// The two left operands.
  PALMETTE_DEVICE void decode(const Chunk& table, Chunk* operands) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) operands[i / 4].words[i % 4] = levels(table, i % 2, i / 2);
  }

 private:
  static constexpr int kLow = kBits < 4 ? 2 : 4, kHigh = kBits - kLow;

  Pair<uint32_t> low_[kLow / 2] = {}, high_{};
  uint32_t steps_ = 0;
};

/// The products of a decoded tile with eight rows, for the lane's first output and then its second. The lane gives its
/// inputs of row g, and gets the rows 2 t and 2 t + 1.
PALMETTE_DEVICE QuadOf<int> tile_products(const Chunk* operands, const Chunk& x) {
  QuadOf<int> products{};
  multiply_bytes(operands[0].words, x.words, products.values);
  multiply_bytes(operands[1].words, x.words + 2, products.values);
  return products;
}

/// Four inputs as the codes take them. Each half of a warp rotates a group, and rounds it to bytes.
struct CodedQuad {
  PALMETTE_DEVICE CodedQuad(const Matrix& w, Quad x, int quad) {
    constexpr int kLanes = kGroup / kQuad;
    if (given(w.input_scales)) {
      const Quad scales = quad * kQuad < w.inputs ? element<Quad>(w.input_scales, quad) : Quad{};
      for (int i = 0; i < kQuad; ++i) x[i] *= scales[i] / 8;
      x = {{x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]}};
      x = {{x[0] + x[2], x[1] + x[3], x[0] - x[2], x[1] - x[3]}};
      for (int span = 1; span < kLanes; span *= 2) {
        for (int i = 0; i < kQuad; ++i)
          x[i] = shuffle(x[i], lane_index() ^ span) + ((lane_index() & span) != 0 ? -x[i] : x[i]);
      }
    }
    uint32_t most = bits_of(0x1p-100F);  // As integers, NaN is the largest magnitude, and so reaches the step.
    for (int i = 0; i < kQuad; ++i) most = Most()(most, bits_of(fabsf(x[i])));
    step = float_of(over_warp(most, Most(), kLanes)) * (1.0F / 127);
    for (int i = 0; i < kQuad; ++i)
      bytes |= (static_cast<uint32_t>(static_cast<int>(rintf(fminf(x[i] * reciprocal(step), 127)))) & 0xFF) << 8 * i;
  }

  uint32_t bytes = 0;
  float step;
};

/// A thread for each quad of the padded rows of a group.
PALMETTE_KERNEL void code_inputs_kernel(PALMETTE_CONSTANT CodedProduct p) {
  constexpr int kLanes = kGroup / kQuad;
  allow_next();
  wait_for_previous();
  const auto row = static_cast<int>(global_index()) / kLanes,
             quad = static_cast<int>(block_down()) * kLanes + lane_index() % kLanes;
  const int quads = p.weight.inputs / kQuad;
  const CodedQuad x(p.weight, row < p.rows && quad < quads ? load_quad(p.x, row * quads + quad) : Quad{}, quad);
  const int64_t place = block_down() * CodedProduct::padded(p.rows) + row;
  element<uint32_t>(p.bytes, place * kLanes + quad % kLanes) = x.bytes;
  if (quad % kLanes == 0) element<float>(p.steps, place) = x.step;
}

constexpr int kCodedWarps = 8;

/// A block multiplies one strip by kEights times eight rows. Its warps share out the groups.
template <int kEights>
PALMETTE_KERNEL void multiply_codes_kernel(PALMETTE_CONSTANT CodedProduct p) {
  const Matrix& w = p.weight;
  const int groups = groups_of(w), rows = static_cast<int>(p.rows),
            first = static_cast<int>(block_down()) * 8 * kEights;
  const Strip strip(w, static_cast<int>(block_across()));
  allow_next();
  if (thread_index() == 0)
    prefetch(strip.codes, int64_t{strip.first_tile} * strip.bits * kPlaneBytes, groups * strip.bits * kPlaneBytes);
  wait_for_previous();
  const auto table = element<Chunk>(w.levels, 0);
  Quad sums[kEights] = {};
  strip.with_bits([&]<int kBits>() {
#pragma unroll 2
    for (int group = warp_index(); group < groups; group += warp_count()) {
      const int place = group * static_cast<int>(CodedProduct::padded(rows)) + first;
      const Tile<kBits> tile(strip, group);
      Chunk operands[2];
      tile.decode(table, operands);
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
        const QuadOf<int> products =
            tile_products(operands, element<Chunk>(p.bytes, 4 * (place + 8 * eight) + lane_index()));
        const auto steps = element<Pair<float>>(p.steps, place / 2 + 4 * eight + lane_index() % 4);
        for (int i = 0; i < kQuad; ++i)
          sums[eight][i] = fmaf(static_cast<float>(products[i]) * tile.step(i / 2), steps.of[i % 2], sums[eight][i]);
      }
    }
  });
  constexpr int kSums = 8 * kEights * kStrip;
  float* const shared = shared_memory<float>();  // [warps, rows, outputs]
#pragma unroll
  for (int i = 0; i < kEights * kQuad; ++i) {
    const int row = i / kQuad * 8 + lane_index() % 4 * 2 + i % 2, output = lane_index() / 4 * 2 + i % kQuad / 2;
    shared[warp_index() * kSums + row * kStrip + output] = sums[i / kQuad][i % kQuad];
  }
  sync_block();
  for (int i = thread_index(); i < kSums; i += thread_count()) {
    const int64_t row = first + i / kStrip, output = block_across() * kStrip + i % kStrip;
    if (row >= rows || output >= w.outputs) continue;
    float sum = 0;
    for (int warp = 0; warp < warp_count(); ++warp) sum += shared[warp * kSums + i];
    store(p.out, row * w.outputs + output, sum * load(w.scales, output) + (given(p.bias) ? load(p.bias, output) : 0));
  }
}

void multiply_codes(const Queue& queue, const CodedProduct& p) {
  const int64_t padded = CodedProduct::padded(p.rows), rows = std::min<int64_t>(padded, 32);
  const int warps = std::min(groups_of(p.weight), kCodedWarps);
  launch(code_inputs_kernel, queue, {padded / 8, groups_of(p.weight), 8 * kGroup / kQuad, 0, true}, p);
  launch(rows == 8 ? multiply_codes_kernel<1> : (rows == 16 ? multiply_codes_kernel<2> : multiply_codes_kernel<4>),
         queue,
         {strips_of(p.weight), divide_up(p.rows, rows), warps * kWarp, warps * rows * kStrip * int64_t{sizeof(float)},
          true},
         p);
}

/// A warp for each tile.
PALMETTE_KERNEL void expand_codes_kernel(PALMETTE_CONSTANT Expansion e) {
  const Matrix& w = e.weight;
  const int groups = groups_of(w), index = static_cast<int>(global_index() / kWarp), group = index % groups;
  if (index / groups >= strips_of(w)) return;
  const Strip strip(w, index / groups);
  const auto table = element<Chunk>(w.levels, 0);
  strip.with_bits([&]<int kBits>() {
    const Tile<kBits> tile(strip, group);
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      const int64_t output = index / groups * kStrip + lane_index() / 4 * 2 + own;
      if (output >= w.outputs) continue;
      Chunk levels{};
      for (int line = 0; line < 4; ++line) levels.words[line] = tile.levels(table, own, line);
      store_scaled<Type::kInt8>(e.out, (output * groups + group) * 4 + lane_index() % 4, levels,
                                load(w.scales, output) * tile.step(own));
    }
  });
}

}  // namespace
}  // namespace palmette::gpu

// Reading the rows of a dense or a sparse Matrix. A warp takes a row, and its lanes read whole chunks side by side.
#pragma once

#include "backend/cuda/loops-inl.h"

namespace palmette::gpu {
namespace {

constexpr int scales_in_row(const Matrix& w) { return ((w.inputs - 1) >> w.group_bits) + 1; }

/// The chunks of a dense row.
template <Type kType>
constexpr int chunks_of(const Matrix& w) {
  return (w.inputs + kInChunk<kType> - 1) / kInChunk<kType>;
}

/// Where a quad of the inputs of a dense matrix is held. Lanes that read a few quads each then take different banks.
constexpr int spread_place(int quad) { return quad + quad / 8; }

/// This lane's terms of a dense row's product with the inputs.
template <Type kType>
PALMETTE_DEVICE float dense_terms(const Matrix& w, int output, const Quad* x) {
  constexpr int kQuads = kInChunk<kType> / kQuad, kAtOnce = kType == Type::kInt8 ? 4 : 8;
  const int chunks = chunks_of<kType>(w);
  float sum = 0;
  for (int first = lane_index(); first < chunks; first += kAtOnce * kWarp) {
    Chunk read[kAtOnce] = {};
    uint16_t scales[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int chunk = first + i * kWarp;
      if (chunk >= chunks) break;
      read[i] = element<Chunk>(w.values, int64_t{output} * chunks + chunk);
      if (kType == Type::kInt8)
        scales[i] = element<uint16_t>(w.scales, int64_t{output} * scales_in_row(w) + (chunk * 16 >> w.group_bits));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kWarp >= chunks) break;
      float part = 0;
#pragma unroll
      for (int q = 0; q < kQuads; ++q) {
        const Quad inputs = x[spread_place(first * kQuads) + spread_place(i * kWarp * kQuads) + q];
        for (int j = 0; j < kQuad; ++j) part = fmaf(number_in<kType>(&read[i], q * kQuad + j), inputs[j], part);
      }
      sum = fmaf(part, kType == Type::kInt8 ? widened(Type::kBFloat16, scales[i]) : 1, sum);
    }
  }
  return sum;
}

/// A Packet in registers.
template <Type kType>
class HeldPacket {
 public:
  static constexpr int kChunks = Packet::kValues / kInChunk<kType>;

  HeldPacket() = default;

  PALMETTE_DEVICE HeldPacket(const Matrix& w, int packet) : gaps_(element<Gaps>(w.gaps, packet)) {
    const int64_t packets = w.gaps.bytes / int64_t{sizeof(Gaps)};
    for (int i = 0; i < kChunks; ++i) values_[i] = element<Chunk>(w.values, i * packets + packet);
  }

  /// Calls visit(offset, value) for each value. The offset is its input's in a row of floats, in bytes.
  template <class Visit>
  PALMETTE_DEVICE void for_each(int inputs, Visit visit) const {
    constexpr uint32_t kEach = 0x01010101, kStep = kWarp * sizeof(float);
    const auto cycle = static_cast<uint32_t>(Packet::cycle(inputs) * sizeof(float));
    const auto top_bits = [&](uint32_t word) { return dot_of_bytes(word >> 6 & 3 * kEach, 0x40100401, 0); };
    uint32_t offset = (top_bits(gaps_.words[0]) + 256 * top_bits(gaps_.words[1])) * uint32_t{sizeof(float)};
#pragma unroll
    for (int i = 0; i < Packet::kValues; ++i) {
      const uint32_t steps = (gaps_.words[i / 8] >> i / 4 % 2 * 3 & 7 * kEach) + kEach;
      offset = dot_of_bytes(steps, kStep << i % 4 * 8, offset);
      offset = Least()(offset, offset - cycle);  // Within the cycle, the difference wraps around.
      visit(offset, number_in<kType>(values_, i));
    }
  }

 private:
  struct alignas(8) Gaps {
    uint32_t words[2];
  };

  Gaps gaps_;
  Chunk values_[kChunks];
};

/// This lane's terms of the product of a sparse row, whose packets are [begin, end), with the inputs. `scales` is the
/// warp's room for the row's.
template <Type kType>
PALMETTE_DEVICE float sparse_terms(const Matrix& w, int output, int begin, int end, const char* x, float* scales) {
  constexpr int kAtOnce = kType == Type::kFloat32 ? 1 : (kType == Type::kInt8 ? 3 : 2);
  const int lanes = Packet::lanes(end - begin), inputs = w.inputs, shift = w.group_bits + 2;
  const int own_end = lane_index() < lanes ? end - lane_index() : 0;
  float sum = 0;
  for (int first = begin; first < end; first += kAtOnce * lanes) {
    HeldPacket<kType> packets[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * lanes < own_end) packets[i] = {w, first + i * lanes + lane_index()};
    }
    if (kType == Type::kInt8 && first == begin) {
      const int groups = scales_in_row(w);
      sync_warp();
      for (int i = lane_index(); i << w.group_bits < Packet::cycle(inputs); i += kWarp)
        scales[i] =
            i < groups ? widened(Type::kBFloat16, element<uint16_t>(w.scales, int64_t{output} * groups + i)) : 0;
      sync_warp();
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * lanes >= own_end) break;
      packets[i].for_each(inputs, [&](uint32_t offset, float value) {
        const float weight = kType == Type::kInt8 ? value * scales[offset >> shift] : value;
        sum = fmaf(weight, *reinterpret_cast<const float*>(x + offset), sum);
      });
    }
  }
  return sum;
}

/// The quads in a row of an Expansion.
constexpr int expanded_quads(const Matrix& w) { return (w.inputs + 63) / 64 * (64 / kQuad); }

/// A block for each row.
PALMETTE_KERNEL void expand_dense_kernel(PALMETTE_CONSTANT Expansion e) {
  const Matrix& w = e.weight;
  const int64_t output = block_across();
  with_type(w.values.type, [&]<Type kType>() {
    const int chunks = chunks_of<kType>(w), padded = expanded_quads(w) * kQuad / kInChunk<kType>;
    for (int chunk = thread_index(); chunk < chunks; chunk += thread_count()) {
      const float scale =
          given(w.scales) ? load(w.scales, output * scales_in_row(w) + (chunk * 16 >> w.group_bits)) : 1;
      store_scaled<kType>(e.out, output * padded + chunk, element<Chunk>(w.values, output * chunks + chunk), scale);
    }
  });
}

/// A block for each row, which it gathers in shared memory.
PALMETTE_KERNEL void expand_sparse_kernel(PALMETTE_CONSTANT Expansion e) {
  const Matrix& w = e.weight;
  const int64_t output = block_across();
  const int begin = element<int>(w.starts, output), end = element<int>(w.starts, output + 1), quads = w.inputs / kQuad;
  Quad* const row = shared_memory<Quad>();
  for (int q = thread_index(); q < quads; q += thread_count()) row[q] = {};
  sync_block();
  with_type(w.values.type, [&]<Type kType>() {
    for (int packet = begin + thread_index(); packet < end; packet += thread_count()) {
      HeldPacket<kType>(w, packet).for_each(w.inputs, [&](uint32_t offset, float value) {
        if (value != 0) *shared_memory<float>(offset) = value;
      });
    }
  });
  sync_block();
  for (int q = thread_index(); q < quads; q += thread_count()) {
    const float scale = given(w.scales) ? load(w.scales, output * scales_in_row(w) + (q * kQuad >> w.group_bits)) : 1;
    Quad quad = row[q];
    for (int i = 0; i < kQuad; ++i) quad[i] *= scale;
    store_quad(e.out, output * expanded_quads(w) + q, quad);
  }
}

}  // namespace
}  // namespace palmette::gpu

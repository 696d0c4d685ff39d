// What the kernels share: reading and writing numbers of any type, and reductions over a warp or a block.
#pragma once

#include <algorithm>
#include <cmath>

#include "backend/cuda/kernels.h"

namespace palmette::gpu {
namespace {

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// Enough whole warps for a thread to have about two of the items.
constexpr int threads_for(int64_t items, int most) {
  return static_cast<int>(std::min<int64_t>(divide_up(items, 2 * kWarp) * kWarp, most));
}

PALMETTE_DEVICE int lane_index() { return thread_index() & (kWarp - 1); }
PALMETTE_DEVICE int warp_index() { return thread_index() >> 5; }
PALMETTE_DEVICE int warp_count() { return thread_count() >> 5; }
PALMETTE_DEVICE int64_t global_index() { return block_across() * thread_count() + thread_index(); }
PALMETTE_DEVICE uint32_t lanes_before() { return (1U << lane_index()) - 1; }
PALMETTE_DEVICE bool given(const Buffer& buffer) { return buffer.data != nullptr; }

PALMETTE_DEVICE float widened(Type type, uint16_t bits) {
  return type == Type::kBFloat16 ? float_of(static_cast<uint32_t>(bits) << 16) : float_of_half(bits);
}

PALMETTE_DEVICE uint16_t narrowed(Type type, float x) { return type == Type::kBFloat16 ? bfloat16_of(x) : half_of(x); }

PALMETTE_DEVICE float load(const Buffer& buffer, int64_t index) {
  if (buffer.type == Type::kFloat32) return element<float>(buffer, index);
  if (buffer.type == Type::kInt8) return element<int8_t>(buffer, index);
  return widened(buffer.type, element<uint16_t>(buffer, index));
}

PALMETTE_DEVICE void store(const Buffer& buffer, int64_t index, float x) {
  if (buffer.type == Type::kFloat32) {
    element<float>(buffer, index) = x;
  } else {
    element<uint16_t>(buffer, index) = narrowed(buffer.type, x);
  }
}

template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T of[2];
};

/// Numbers that one instruction moves.
template <class T>
struct alignas(kQuad * sizeof(T)) QuadOf {
  PALMETTE_DEVICE T& operator[](int i) { return values[i]; }
  PALMETTE_DEVICE const T& operator[](int i) const { return values[i]; }

  T values[kQuad];
};
using Quad = QuadOf<float>;

/// The quad with this number, in a buffer of a floating type.
template <Type kType>
PALMETTE_DEVICE Quad quad_of(const Buffer& buffer, int64_t index) {
  if (kType == Type::kFloat32) return element<Quad>(buffer, index);
  const auto bits = element<QuadOf<uint16_t>>(buffer, index);
  Quad quad{};
  for (int i = 0; i < kQuad; ++i) quad[i] = widened(kType, bits[i]);
  return quad;
}

/// The same, or `absent` four times if the buffer is not given.
PALMETTE_DEVICE Quad load_quad(const Buffer& buffer, int64_t index, float absent = 0) {
  if (!given(buffer)) return {{absent, absent, absent, absent}};
  if (buffer.type == Type::kFloat32) return quad_of<Type::kFloat32>(buffer, index);
  return buffer.type == Type::kBFloat16 ? quad_of<Type::kBFloat16>(buffer, index)
                                        : quad_of<Type::kFloat16>(buffer, index);
}

/// It does nothing if the buffer is not given.
PALMETTE_DEVICE void store_quad(const Buffer& buffer, int64_t index, const Quad& quad) {
  if (!given(buffer)) return;
  if (buffer.type == Type::kFloat32) {
    element<Quad>(buffer, index) = quad;
    return;
  }
  QuadOf<uint16_t> bits{};
  for (int i = 0; i < kQuad; ++i) bits[i] = narrowed(buffer.type, quad[i]);
  element<QuadOf<uint16_t>>(buffer, index) = bits;
}

/// The most bytes that one instruction moves.
struct alignas(kAlignment) Chunk {
  uint32_t words[4];
};

template <Type kType>
constexpr int kInChunk = kType == Type::kFloat32 ? 4 : (kType == Type::kInt8 ? 16 : 8);

/// A number of some chunks. Its index must be known to the compiler, or they would not stay in registers.
template <Type kType>
PALMETTE_DEVICE float number_in(const Chunk* chunks, int index) {
  constexpr int kInWord = kInChunk<kType> / 4;
  const uint32_t word = chunks[index / kInChunk<kType>].words[index / kInWord % 4];
  if (kType == Type::kFloat32) return float_of(word);
  if (kType == Type::kBFloat16) return float_of(index % 2 == 0 ? word << 16 : word & 0xFFFF0000);
  if (kType == Type::kFloat16) return float_of_half(static_cast<uint16_t>(word >> index % 2 * 16));
  // The byte plus 128 becomes the last of 2^23, which is faster than a conversion.
  return float_of(chosen_bytes(word ^ 0x80808080, 0x4B000000, 0x7650 + index % 4)) - (0x1p23F + 128);
}

/// Stores a chunk's numbers times a scale, as the run of so many that has this index. `out` is not of int8.
template <Type kType>
PALMETTE_DEVICE void store_scaled(const Buffer& out, int64_t index, const Chunk& chunk, float scale) {
  constexpr int kQuads = kInChunk<kType> / kQuad;
#pragma unroll
  for (int q = 0; q < kQuads; ++q) {
    Quad quad{};
    for (int i = 0; i < kQuad; ++i) quad[i] = number_in<kType>(&chunk, q * kQuad + i) * scale;
    store_quad(out, index * kQuads + q, quad);
  }
}

/// Calls `work` with a type as its template argument, so that its loops do not branch on that.
template <class Work>
PALMETTE_DEVICE void with_type(Type type, Work work) {
  if (type == Type::kBFloat16) return work.template operator()<Type::kBFloat16>();
  if (type == Type::kInt8) return work.template operator()<Type::kInt8>();
  if (type == Type::kFloat16) return work.template operator()<Type::kFloat16>();
  work.template operator()<Type::kFloat32>();
}

struct Plus {
  template <class T>
  PALMETTE_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Least {
  template <class T>
  PALMETTE_DEVICE T operator()(T a, T b) const {
    return b < a ? b : a;
  }
};

struct Most {
  template <class T>
  PALMETTE_DEVICE T operator()(T a, T b) const {
    return b > a ? b : a;
  }
};

/// Gives every lane the combination of the values in its run of `lanes`, which is a power of two.
template <class T, class Combine>
PALMETTE_DEVICE T over_warp(T value, Combine combine, int lanes = kWarp) {
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value = combine(value, shuffle(value, lane_index() ^ distance));
  return value;
}

/// The sum of the values of the lanes before this one.
PALMETTE_DEVICE int sum_before(int value) {
  int sum = value;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int earlier = shuffle(sum, (lane_index() + kWarp - distance) % kWarp);
    if (lane_index() >= distance) sum += earlier;
  }
  return sum - value;
}

/// The start of a block's shared memory, which over_block uses.
constexpr int64_t kReductionBytes = kWarp * sizeof(float);

/// Gives every thread the combination of all their values. It is also a barrier.
template <class T, class Combine>
PALMETTE_DEVICE T over_block(T value, Combine combine) {
  T* const partials = shared_memory<T>();
  value = over_warp(value, combine);
  if (lane_index() == 0) partials[warp_index()] = value;
  sync_block();
  value = partials[0];
#pragma unroll 4
  for (int warp = 1; warp < warp_count(); ++warp) value = combine(value, partials[warp]);
  sync_block();
  return value;
}

}  // namespace
}  // namespace palmette::gpu

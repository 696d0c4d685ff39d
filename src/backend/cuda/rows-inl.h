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

/// A warp's rows of a block's outputs, which are at most kWarp. Lane i looks after the i-th.
struct WarpRows {
  PALMETTE_DEVICE WarpRows(int begin, int end)
      : first(begin + warp_index()), own(first + lane_index() * warp_count()), count(count_bits(vote(own < end))) {}

  int first, own, count;
};

/// Reads a warp's dense rows a piece at a time.
template <Type kType>
class DenseReader {
 public:
  static constexpr int kChunks = kType == Type::kInt8 ? 2 : 4;  ///< For each lane, in a piece.
  static constexpr int kAhead = 2;

  struct Piece {
    Chunk chunks[kChunks];
    uint16_t scales[kChunks];
    int first;  ///< The number of this lane's first chunk in the row.
  };

  PALMETTE_DEVICE DenseReader(const Matrix& w, const WarpRows& rows, int /*begin*/, int /*scales_at*/)
      : values_(w.values),
        scales_(w.scales),
        chunks_(chunks_of<kType>(w)),
        groups_(scales_in_row(w)),
        group_bits_(w.group_bits),
        output_(rows.first) {}

  /// Returns whether the piece ends its row.
  PALMETTE_DEVICE bool read(Piece& piece) {
    piece.first = next_ + lane_index();
    const int64_t place = int64_t{output_} * chunks_ + piece.first;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int chunk = piece.first + i * kWarp;
      if (chunk < chunks_) piece.chunks[i] = element<Chunk>(values_, place + i * kWarp);
      if (chunk < chunks_ && kType == Type::kInt8)
        piece.scales[i] = element<uint16_t>(scales_, output_ * groups_ + (chunk * 16 >> group_bits_));
    }
    next_ += kChunks * kWarp;
    if (next_ < chunks_) return false;
    output_ += warp_count();
    next_ = 0;
    return true;
  }

  /// This lane's terms of the piece's product with the inputs.
  [[nodiscard]] PALMETTE_DEVICE float terms(const Piece& piece) const {
    constexpr int kQuads = kInChunk<kType> / kQuad;
    const Quad* const x = shared_memory<Quad>(RowProduct::kInputsAt) + spread_place(piece.first * kQuads);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (piece.first + i * kWarp >= chunks_) break;
      float part = kType == Type::kInt8 ? 0 : sum;
#pragma unroll
      for (int q = 0; q < kQuads; ++q) {
        const Quad inputs = x[spread_place(i * kWarp * kQuads) + q];
        for (int j = 0; j < kQuad; ++j) part = fmaf(number_in<kType>(&piece.chunks[i], q * kQuad + j), inputs[j], part);
      }
      sum = kType == Type::kInt8 ? fmaf(part, widened(Type::kBFloat16, piece.scales[i]), sum) : part;
    }
    return sum;
  }

 private:
  Buffer values_, scales_;
  int chunks_, groups_, group_bits_, output_, next_ = 0;
};

/// A Packet in registers.
template <Type kType>
class HeldPacket {
 public:
  static constexpr int kChunks = Packet::kValues / kInChunk<kType>;

  HeldPacket() = default;

  PALMETTE_DEVICE HeldPacket(const Buffer& values, const Buffer& gaps, int packet, int packets)
      : gaps_(element<Pair<uint32_t>>(gaps, packet)) {
    for (int i = 0; i < kChunks; ++i) values_[i] = element<Chunk>(values, i * packets + packet);
  }

  /// Calls visit(offset, value) for each value. The offset is its input's in a row of floats, and like the cycle is in
  /// bytes.
  template <class Visit>
  PALMETTE_DEVICE void for_each(uint32_t cycle, Visit visit) const {
    constexpr uint32_t kEach = 0x01010101, kStep = kWarp * sizeof(float);
    const auto top_bits = [&](int word, uint32_t sum) {
      return dot_of_bytes(gaps_.of[word] & 0xC0 * kEach, 0x40100401, sum);
    };
    uint32_t offset = top_bits(0, top_bits(1, 0) << 8) >> 4;
#pragma unroll
    for (int i = 0; i < Packet::kValues; ++i) {
      const uint32_t steps = (gaps_.of[i / 8] >> i / 4 % 2 * 3 & 7 * kEach) + kEach;
      offset = wrapped(dot_of_bytes(steps, kStep << i % 4 * 8, offset), cycle);
      visit(offset, number_in<kType>(values_, i));
    }
  }

 private:
  Pair<uint32_t> gaps_;
  Chunk values_[kChunks];
};

constexpr int packets_of(const Matrix& w) { return static_cast<int>(w.gaps.bytes >> 3); }
constexpr uint32_t cycle_bytes(const Matrix& w) { return Packet::cycle(w.inputs) * sizeof(float); }
/// The scales that a block holds for a sparse row. The cycle may reach into one more group.
constexpr int held_scales(const Matrix& w) { return ((Packet::cycle(w.inputs) - 1) >> w.group_bits) + 1; }

/// Reads a warp's sparse rows, a packet for each lane at a time.
template <Type kType>
class SparseReader {
 public:
  static constexpr int kAhead = kType == Type::kFloat32 ? 1 : 2;  ///< The pieces that the registers hold.

  struct Piece {
    HeldPacket<kType> packet;
    int scales_at;  ///< Those of its row, in shared memory. It is 0 if this lane has no packet.
  };

  /// For int8 it leaves the rows' scales in shared memory, where those of the output `begin` are at `scales_at`.
  PALMETTE_DEVICE SparseReader(const Matrix& w, const WarpRows& rows, int begin, int scales_at)
      : values_(w.values),
        gaps_(w.gaps),
        packets_(packets_of(w)),
        cycle_(cycle_bytes(w)),
        shift_(w.group_bits + 2),
        scales_step_(kType == Type::kInt8 ? warp_count() * held_scales(w) * 4 : 0),
        scales_at_(kType == Type::kInt8 ? scales_at + (rows.first - begin) * held_scales(w) * 4 : 1) {
    if (lane_index() < rows.count) {
      own_begin_ = element<int>(w.starts, rows.own);
      const int count = element<int>(w.starts, rows.own + 1) - own_begin_;
      own_shape_ = count << 8 | Packet::lanes(count);
    }
    begin_row();
    if (kType != Type::kInt8) return;
    const int groups = scales_in_row(w);
    for (int row = 0; row < rows.count; ++row) {
      const int first = (rows.first + row * warp_count()) * groups;
      for (int i = lane_index(); i < held_scales(w); i += kWarp)
        shared_memory<float>(scales_at_ + row * scales_step_)[i] =
            i < groups ? widened(Type::kBFloat16, element<uint16_t>(w.scales, first + i)) : 0;
    }
  }

  PALMETTE_DEVICE bool read(Piece& piece) {
    piece.scales_at = lane_index() < Least()(lanes_, left_) ? scales_at_ : 0;
    if (piece.scales_at != 0) piece.packet = {values_, gaps_, next_, packets_};
    next_ += lanes_;
    left_ -= lanes_;
    if (left_ > 0) return false;
    ++row_;
    scales_at_ += scales_step_;
    begin_row();
    return true;
  }

  [[nodiscard]] PALMETTE_DEVICE float terms(const Piece& piece) const {
    float sum = 0;
    if (piece.scales_at == 0) return sum;
    piece.packet.for_each(cycle_, [&](uint32_t offset, float value) {
      const float weight =
          kType == Type::kInt8 ? value * shared_memory<float>(piece.scales_at)[offset >> shift_] : value;
      sum = fmaf(weight, *shared_memory<float>(RowProduct::kInputsAt + offset), sum);
    });
    return sum;
  }

 private:
  PALMETTE_DEVICE void begin_row() {
    const int shape = shuffle(own_shape_, row_ & (kWarp - 1));
    next_ = shuffle(own_begin_, row_ & (kWarp - 1)) + lane_index();
    left_ = shape >> 8;
    lanes_ = shape & 0xFF;
  }

  Buffer values_, gaps_;
  int packets_;
  uint32_t cycle_;
  int shift_, scales_step_, scales_at_;
  int own_begin_ = 0, own_shape_ = 0;  // Of the row that this lane looks after: its packets, and the lanes in a turn.
  int row_ = 0, next_ = 0, left_ = 0, lanes_ = 0;
};

/// A warp's products of its rows with the inputs. It keeps some pieces on their way from memory, from the start.
template <class Reader>
class RowSums {
 public:
  PALMETTE_DEVICE RowSums(const Matrix& w, int begin, int end, int scales_at)
      : rows(begin, end), reader_(w, rows, begin, scales_at), unread_(rows.count) {
    for (Slot& slot : slots_) refill(slot);
  }

  /// That of the row that this lane looks after.
  PALMETTE_DEVICE float own_sum() {
    float own = 0, sum = 0;
    for (int done = 0; done < rows.count;) {
#pragma unroll
      for (Slot& slot : slots_) {
        if (done == rows.count) break;
        sum += reader_.terms(slot.piece);
        const bool ends_row = slot.ends_row != 0;
        refill(slot);
        if (!ends_row) continue;
        sum = over_warp(sum, Plus());
        if (lane_index() == done++) own = sum;
        sum = 0;
      }
    }
    return own;
  }

  const WarpRows rows;

 private:
  struct Slot {
    typename Reader::Piece piece;
    int ends_row;
  };

  PALMETTE_DEVICE void refill(Slot& slot) {
    if (unread_ == 0) return;
    slot.ends_row = reader_.read(slot.piece) ? 1 : 0;
    unread_ -= slot.ends_row;
  }

  Reader reader_;
  int unread_;
  Slot slots_[Reader::kAhead] = {};
};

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
      HeldPacket<kType>(w.values, w.gaps, packet, packets_of(w))
          .for_each(cycle_bytes(w), [&](uint32_t offset, float value) {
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

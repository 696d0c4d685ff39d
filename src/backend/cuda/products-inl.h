// A token's products. They take a few microseconds each, so starting one costs as much as running it. Hence each does
// the norm or the activation before it and the sum after it, and reads its first weights while the kernel before it
// ends.
#pragma once

#include <array>
#include <utility>

#include "backend/cuda/codes-inl.h"
#include "backend/cuda/layers-inl.h"
#include "backend/cuda/rows-inl.h"

namespace palmette::gpu {
namespace {

/// How the blocks share out the outputs.
struct Shares {
  int each;                                                                   ///< The outputs of a block.
  int blocks[RowProduct::kMostLayers], outputs[RowProduct::kMostLayers + 1];  ///< Where those of each layer begin.
};

/// A block's run of one layer's outputs, for one row. Every thread of the block calls each of its functions. A
/// processor has time for only a few thousand instructions of each warp, so all that is the same for every output is
/// settled first.
template <Matrix::Form kForm, Type kType>
class RowBlock {
 public:
  using Entry = RowProduct::Entry;
  using Form = Matrix::Form;

  PALMETTE_DEVICE RowBlock(const RowProduct& p, const Shares& shares, int layer, const Matrix& w)
      : p_(p),
        w_(w),
        bias_(p.biases[layer]),
        inputs_(p.layers[0].inputs),
        begin_((static_cast<int>(block_across()) - shares.blocks[layer]) * shares.each),
        end_(Least()(begin_ + shares.each, p.layers[layer].outputs)),
        first_out_(block_down() * shares.outputs[p.layer_count] + shares.outputs[layer]) {}

  PALMETTE_DEVICE void run() {
    if constexpr (kForm == Form::kCodes) {
      enter();
      multiply_strips();
    } else {
      RowSums<std::conditional_t<kForm == Form::kDense, DenseReader<kType>, SparseReader<kType>>> sums(w_, begin_, end_,
                                                                                                       spare_at());
      enter();
      const bool has_row = lane_index() < sums.rows.count;
      const float rest = has_row ? other_terms(sums.rows.own) : 0, sum = sums.own_sum() * factor();
      if (has_row) store(p_.out, first_out_ + sums.rows.own, sum + rest);
    }
  }

 private:
  static constexpr int kSumsAt = 1024;
  static_assert(kSumsAt + RowProduct::kMostWarps * kStrip * sizeof(float) <= RowProduct::kInputsAt);

  /// Waits for x, and leaves f(x) in shared memory, but for the factor of an RMSNorm.
  PALMETTE_DEVICE void enter() const {
#pragma unroll 1
    for (int q = inputs_ / kQuad + thread_index(); q < RowProduct::width(inputs_) / kQuad; q += thread_count())
      input(q) = {};
    wait_for_previous();
    if (p_.x.type == Type::kFloat32) take_inputs<Type::kFloat32>();
    if (p_.x.type == Type::kBFloat16) take_inputs<Type::kBFloat16>();
    if (p_.x.type == Type::kFloat16) take_inputs<Type::kFloat16>();
    if (p_.entry == Entry::kLayerNorm) centre_and_scale();
    sync_block();
    if (kForm == Form::kCodes) round_inputs();
  }

  template <Type kInputs>
  PALMETTE_DEVICE void take_inputs() const {
    const int quads = inputs_ / kQuad,
              start = static_cast<int>(block_down()) * quads * (p_.entry == Entry::kGate ? 2 : 1);
    // The next two quads are on their way while a thread works on these.
    const auto each_quad = [&](auto other_of, auto combine) {
      if (thread_index() >= quads) return;
      Quad next = quad_of<kInputs>(p_.x, start + thread_index()), next_other = other_of(thread_index());
#pragma unroll 1
      for (int q = thread_index(); q < quads; q += thread_count()) {
        Quad x = next;
        const Quad other = next_other;
        if (const int later = q + thread_count(); later < quads) {
          next = quad_of<kInputs>(p_.x, start + later);
          next_other = other_of(later);
        }
        for (int i = 0; i < kQuad; ++i) x[i] = combine(x[i]) * other[i];
        input(q) = x;
      }
    };
    const auto ones = [](int) { return Quad{{1, 1, 1, 1}}; };
    if (p_.entry == Entry::kRmsNorm) {
      float squares = 0;
      each_quad([&](int q) { return given(p_.norm_weight) ? element<Quad>(p_.norm_weight, q) : ones(q); },
                [&](float x) {
                  squares = fmaf(x, x, squares);
                  return x;
                });
      squares = over_warp(squares, Plus());
      if (lane_index() == 0) shared_memory<float>()[warp_index()] = squares;
    } else if (p_.entry >= Entry::kActivation) {
      each_quad([&](int q) { return p_.entry == Entry::kGate ? quad_of<kInputs>(p_.x, start + quads + q) : ones(q); },
                [&](float x) { return Activated(x, p_.linear, p_.cubic).value; });
    } else {
      each_quad(ones, [](float x) { return x; });
    }
  }

  /// Of the sums. Whole warps call it.
  [[nodiscard]] PALMETTE_DEVICE float factor() const {
    if (p_.entry != Entry::kRmsNorm) return p_.scale;
    return p_.scale *
           inverse_deviation(over_warp(lane_index() < warp_count() ? shared_memory<float>()[lane_index()] : 0, Plus()));
  }

  [[nodiscard]] PALMETTE_DEVICE float other_terms(int output) const {
    return (given(bias_) ? p_.scale * element<float>(bias_, output) : 0) +
           (given(p_.onto) ? element<float>(p_.onto, first_out_ + output) : 0);
  }

  [[nodiscard]] PALMETTE_DEVICE Quad& input(int quad) const {
    return shared_memory<Quad>(RowProduct::kInputsAt)[kForm == Form::kDense ? spread_place(quad) : quad];
  }

  [[nodiscard]] PALMETTE_DEVICE int spare_at() const { return RowProduct::spare_at(inputs_); }
  [[nodiscard]] PALMETTE_DEVICE int steps_at() const { return spare_at() + RowProduct::width(inputs_); }

  [[nodiscard]] PALMETTE_DEVICE float inverse_deviation(float squares) const {
    return inverse_root(squares * reciprocal(static_cast<float>(inputs_)) + p_.epsilon);
  }

  PALMETTE_DEVICE void centre_and_scale() const {
    const auto sum_of = [&](auto term) {
      float sum = 0;
#pragma unroll 1
      for (int q = thread_index(); q < inputs_ / kQuad; q += thread_count()) {
        for (const float x : input(q).values) sum += term(x);
      }
      return over_block(sum, Plus());
    };
    const float mean = sum_of([](float x) { return x; }) * reciprocal(static_cast<float>(inputs_));
    const float inverse = inverse_deviation(sum_of([&](float x) { return (x - mean) * (x - mean); }));
#pragma unroll 1
    for (int q = thread_index(); q < inputs_ / kQuad; q += thread_count()) {
      const Quad weight = given(p_.norm_weight) ? element<Quad>(p_.norm_weight, q) : Quad{{1, 1, 1, 1}};
      const Quad bias = given(p_.norm_bias) ? element<Quad>(p_.norm_bias, q) : Quad{};
      for (int i = 0; i < kQuad; ++i) input(q)[i] = (input(q)[i] - mean) * inverse * weight[i] + bias[i];
    }
  }

  PALMETTE_DEVICE void round_inputs() const {
    for (int q = thread_index(); (q - lane_index()) * kQuad < inputs_; q += thread_count()) {
      const CodedQuad x(w_, input(q), q);
      shared_memory<uint32_t>(spare_at())[q] = x.bytes;
      if (q % (kGroup / kQuad) == 0) shared_memory<float>(steps_at())[q / (kGroup / kQuad)] = x.step;
    }
    sync_block();
  }

  /// A lane's sums for its two outputs of a strip, over every so many groups. All eight rows of the products are alike.
  template <int kBits>
  PALMETTE_DEVICE void add_groups(const Strip& strip, int first_group, int stride, float* sums) const {
    constexpr int kAtOnce = 4;
    const auto table = element<Chunk>(w_.levels, 0);
    const int groups = (inputs_ + kGroup - 1) / kGroup;
#pragma unroll 1
    for (int first = first_group; first < groups; first += kAtOnce * stride) {
      Tile<kBits> tiles[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) tiles[i] = {strip, Least()(first + i * stride, groups - 1)};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int group = first + i * stride;
        if (group >= groups) break;
        Chunk operands[2];
        tiles[i].decode(table, operands);
        const QuadOf<int> products =
            tile_products(operands, shared_memory<Chunk>(spare_at())[4 * group + lane_index() % 4]);
        const float step = shared_memory<float>(steps_at())[group];
        for (int own = 0; own < 2; ++own)
          sums[own] = fmaf(static_cast<float>(products[2 * own]), tiles[i].step(own) * step, sums[own]);
      }
    }
  }

  /// In rounds. If there are fewer strips than warps, some warps share out the groups of each.
  PALMETTE_DEVICE void multiply_strips() const {
    float* const shared = shared_memory<float>(kSumsAt);
    for (int first = begin_; first < end_; first += warp_count() * kStrip) {
      const int strips = Least()((end_ - first + kStrip - 1) / kStrip, warp_count()), sharing = warp_count() / strips;
      if (warp_index() < strips * sharing) {
        const Strip strip(w_, first / kStrip + warp_index() / sharing);
        float sums[2] = {};
        strip.with_bits([&]<int kBits>() { add_groups<kBits>(strip, warp_index() % sharing, sharing, sums); });
        if (lane_index() % 2 == 0)
          shared[warp_index() * kStrip + lane_index() / 2] = lane_index() % 4 == 0 ? sums[0] : sums[1];
      }
      const int output = first + thread_index();
      const bool has_output = output < Least()(first + strips * kStrip, end_);
      const float rest = has_output ? other_terms(output) : 0;
      const float scale = factor() * (has_output ? widened(Type::kBFloat16, element<uint16_t>(w_.scales, output)) : 0);
      sync_block();
      if (has_output) {
        float sum = 0;
#pragma unroll 4
        for (int i = 0; i < sharing; ++i)
          sum += shared[(thread_index() / kStrip * sharing + i) * kStrip + thread_index() % kStrip];
        store(p_.out, first_out_ + output, sum * scale + rest);
      }
      sync_block();
    }
  }

  const RowProduct& p_;
  const Matrix& w_;
  const Buffer& bias_;
  int inputs_, begin_, end_;
  int64_t first_out_;
};

/// A block whose matrix is of another kind leaves its outputs to another launch.
template <int kKind>
PALMETTE_HALF_KERNEL(RowProduct::kMostWarps* kWarp)
void multiply_rows_kernel(PALMETTE_CONSTANT RowProduct p, PALMETTE_CONSTANT Shares shares) {
  allow_next();
  if (given(p.choices)) wait_for_previous();
  const int layer = (block_across() >= shares.blocks[1] ? 1 : 0) + (block_across() >= shares.blocks[2] ? 1 : 0);
  const Matrix& w =
      given(p.choices) ? element<Matrix>(p.choices, element<int64_t>(p.chosen, block_down())) : p.layers[layer];
  if (w.kind() != kKind) return wait_for_previous();
  RowBlock<static_cast<Matrix::Form>(kKind / 4), static_cast<Type>(kKind % 4)>(p, shares, layer, w).run();
}

template <int... kKind>
constexpr auto rows_kernels(std::integer_sequence<int, kKind...> /*kinds*/) {
  return std::array{multiply_rows_kernel<kKind>...};
}

/// Two blocks for each processor. One would let the next kernel start sooner, but measures slower.
void multiply_rows(const Queue& queue, const RowProduct& p) {
  constexpr int kSparseInt8 = Matrix{.form = Matrix::Form::kSparse, .values = {.type = Type::kInt8}}.kind();
  const int inputs = p.layers[0].inputs, threads = threads_for(inputs, RowProduct::kMostWarps * kWarp);
  const int wanted = 2 * processors(queue.device) / static_cast<int>(p.rows);
  Shares shares{};
  uint32_t kinds = p.chosen_kinds;
  for (int i = 0; i < RowProduct::kMostLayers; ++i) {
    shares.outputs[i + 1] = shares.outputs[i] + p.layers[i].outputs;
    if (i < p.layer_count) kinds |= 1U << p.layers[i].kind();
  }
  const auto blocks_of = [&](int layers) {
    int64_t blocks = 0;
    for (int i = 0; i < layers; ++i) blocks += divide_up(p.layers[i].outputs, shares.each);
    return static_cast<int>(blocks);
  };
  const int unit = kinds >> (Matrix::kKinds - 1) != 0 ? kStrip : 1;
  const int scales = (kinds >> kSparseInt8 & 1) != 0 ? held_scales({.inputs = inputs, .group_bits = 8}) : 1;
  const int most = std::min(threads, RowProduct::spare_bytes(inputs) / 4 / scales);
  shares.each = std::clamp(shares.outputs[p.layer_count] / std::max(wanted, 1), unit, most) / unit * unit;
  while (blocks_of(p.layer_count) > wanted && shares.each + unit <= most) shares.each += unit;
  for (int i = 0; i < RowProduct::kMostLayers; ++i) shares.blocks[i] = blocks_of(i);
  for (int kind = 0; const auto kernel : rows_kernels(std::make_integer_sequence<int, Matrix::kKinds>())) {
    if ((kinds >> kind++ & 1) != 0)
      launch(kernel, queue, {blocks_of(p.layer_count), p.rows, threads, RowProduct::shared_bytes(inputs), true}, p,
             shares);
  }
}

void expand(const Queue& queue, const Expansion& e) {
  const Matrix& w = e.weight;
  if (w.form == Matrix::Form::kCodes)
    return launch(expand_codes_kernel, queue, {divide_up(int64_t{strips_of(w)} * groups_of(w) * kWarp, 256)}, e);
  const bool sparse = w.form == Matrix::Form::kSparse;
  launch(sparse ? expand_sparse_kernel : expand_dense_kernel, queue,
         {w.outputs, 1, threads_for(divide_up(w.inputs, 8), 256), sparse ? w.inputs * int64_t{sizeof(float)} : 0}, e);
}

}  // namespace
}  // namespace palmette::gpu

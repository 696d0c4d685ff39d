// A token's products. They take a few microseconds each, so starting one costs as much as running it. Hence each does
// the norm or the activation before it and the sum after it, and fetches its weights while the kernel before it still
// runs.
#pragma once

#include <array>
#include <utility>

#include "backend/cuda/codes-inl.h"
#include "backend/cuda/layers-inl.h"
#include "backend/cuda/rows-inl.h"

namespace palmette::gpu {
namespace {

/// Where the blocks and the outputs of each layer begin, and those of the last end.
struct Shares {
  int blocks[RowProduct::kMostLayers + 1], outputs[RowProduct::kMostLayers + 1];
};

/// A block's run of one layer's outputs, for one row. Every thread of the block calls each of its functions.
template <int kKind>
class RowBlock {
 public:
  using Entry = RowProduct::Entry;
  using Form = Matrix::Form;

  static constexpr auto kForm = static_cast<Form>(kKind / 4);
  static constexpr auto kType = static_cast<Type>(kKind % 4);

  PALMETTE_DEVICE RowBlock(const RowProduct& p, const Shares& shares)
      : p_(p), w_(*shared_memory<Matrix>(kReductionBytes)), width_(RowProduct::width(p.layers[0].inputs)) {
    const auto number = static_cast<int>(block_across());
    while (number >= shares.blocks[layer_ + 1]) ++layer_;
    const Matrix& own_matrix =
        given(p.choices) ? element<Matrix>(p.choices, element<int64_t>(p.chosen, block_down())) : p.layers[layer_];
    static_assert(sizeof(Matrix) <= kWarp * sizeof(uint64_t));
    if (thread_index() * sizeof(uint64_t) < sizeof(Matrix)) {
      shared_memory<uint64_t>(kReductionBytes)[thread_index()] =
          reinterpret_cast<const uint64_t*>(&own_matrix)[thread_index()];
    }
    sync_block();
    const int64_t units = kForm == Form::kCodes ? strips_of(w_) : w_.outputs, own = number - shares.blocks[layer_];
    const int blocks = shares.blocks[layer_ + 1] - shares.blocks[layer_];
    begin_ = static_cast<int>(units * own / blocks);
    end_ = static_cast<int>(units * (own + 1) / blocks);
    first_out_ = block_down() * shares.outputs[p.layer_count] + shares.outputs[layer_];
  }

  /// If not, another launch takes its outputs.
  [[nodiscard]] PALMETTE_DEVICE bool has_its_kind() const { return w_.kind() == kKind; }

  /// Asks for as many of its weights as the cache will keep until they are read.
  PALMETTE_DEVICE void fetch_ahead() const {
    constexpr int64_t kMostBytes = 96 << 10;
    const auto whole = [](const Buffer& buffer) { prefetch(buffer, 0, block_across() == 0 ? buffer.bytes : 0); };
    for (const Buffer* buffer : {&p_.norm_weight, &p_.norm_bias, &p_.biases[layer_]}) whole(*buffer);
    if (begin_ == end_) return;
    const auto own_part = [&](const Buffer& buffer, int units) {
      prefetch(buffer, buffer.bytes / units * begin_, Least()(buffer.bytes / units * (end_ - begin_), kMostBytes));
    };
    if (kForm == Form::kCodes) {
      const Strip strip(w_, begin_);
      const int64_t first = strip.first_tile * strip.bits * kPlaneBytes;
      const int64_t bytes = int64_t{end_ - begin_} * groups_of(w_) * strip.bits * kPlaneBytes;
      prefetch(strip.codes, first, Least()(Least()(bytes, strip.codes.bytes - first), kMostBytes));
      for (const Buffer* buffer : {&w_.steps, &w_.scales}) own_part(*buffer, strips_of(w_));
      for (const Buffer* buffer : {&w_.levels, &w_.input_scales}) prefetch(*buffer, 0, begin_ == 0 ? buffer->bytes : 0);
      return;
    }
    own_part(w_.scales, w_.outputs);
    if (kForm == Form::kDense) return own_part(w_.values, w_.outputs);
    const int64_t packets = w_.gaps.bytes / 8, first = element<int>(w_.starts, begin_);
    const int64_t count = Least()(element<int>(w_.starts, end_) - first, kMostBytes / (w_.values.bytes / packets + 8));
    prefetch(w_.gaps, 8 * first, 8 * count);
    for (int64_t part = 0; part < w_.values.bytes; part += kAlignment * packets)
      prefetch(w_.values, part + kAlignment * first, kAlignment * count);
  }

  /// Leaves f(x) in shared memory, but for the factor of an RMSNorm, which can wait for the sums.
  PALMETTE_DEVICE void enter() {
    constexpr int kAtOnce = 3;
    const int quads = w_.inputs / kQuad;
    const int64_t start = block_down() * quads * (p_.entry == Entry::kGate ? 2 : 1);
    float squares = 0;
    for (int first = thread_index(); first < width_ / kQuad; first += kAtOnce * thread_count()) {
      Quad x[kAtOnce], factors[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int q = first + i * thread_count();
        x[i] = q < quads ? load_quad(p_.x, start + q) : Quad{};
        factors[i] = {{1, 1, 1, 1}};
        if (q < quads && p_.entry == Entry::kGate) factors[i] = load_quad(p_.x, start + quads + q);
        if (q < quads && p_.entry == Entry::kRmsNorm) factors[i] = load_quad(p_.norm_weight, q, 1);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * thread_count() >= width_ / kQuad) break;
        for (int j = 0; j < kQuad; ++j) {
          squares = fmaf(x[i][j], x[i][j], squares);
          x[i][j] = (p_.entry >= Entry::kActivation ? Activated(x[i][j], p_.linear, p_.cubic).value : x[i][j]) *
                    factors[i][j];
        }
        input(first + i * thread_count()) = x[i];
      }
    }
    if (p_.entry == Entry::kLayerNorm) centre_and_scale();
    if (kForm == Form::kCodes) round_inputs();
    if (p_.entry == Entry::kRmsNorm) {
      factor_ = inverse_deviation(squares);  // Its sum is a barrier too.
    } else {
      sync_block();
    }
  }

  PALMETTE_DEVICE void multiply() const {
    if (kForm == Form::kCodes) return multiply_strips();
    const auto bound = [&](int output) {
      return kForm == Form::kSparse && output <= end_ ? element<int>(w_.starts, output) : 0;
    };
    int next_begin = bound(begin_ + warp_index()), next_end = bound(begin_ + warp_index() + 1);
    for (int output = begin_ + warp_index(); output < end_; output += warp_count()) {
      const int begin = next_begin, end = next_end;
      next_begin = bound(output + warp_count());
      next_end = bound(output + warp_count() + 1);
      const Result result(*this, output);
      const float terms = kForm == Form::kDense
                              ? dense_terms<kType>(w_, output, shared_memory<Quad>(kInputsAt))
                              : sparse_terms<kType>(w_, output, begin, end, shared_memory<char>(kInputsAt),
                                                    shared_memory<float>(spare_at()) + warp_index() * (width_ / 64));
      const float sum = over_warp(terms, Plus());
      if (lane_index() == 0) result.write(sum);
    }
  }

 private:
  static constexpr int64_t kSumsAt = 1024, kInputsAt = RowProduct::kInputsAt;
  static_assert(kReductionBytes + sizeof(Matrix) <= kSumsAt &&
                RowProduct::kMostWarps * kStrip * sizeof(float) <= kInputsAt - kSumsAt);

  /// An output's other terms, which are read while its sum is formed.
  struct Result {
    PALMETTE_DEVICE Result(const RowBlock& of, int output)
        : owner(of),
          place(of.first_out_ + output),
          bias(given(of.p_.biases[of.layer_]) ? load(of.p_.biases[of.layer_], output) : 0),
          onto(given(of.p_.onto) ? load(of.p_.onto, place) : 0) {}

    PALMETTE_DEVICE void write(float sum) const {
      store(owner.p_.out, place, onto + owner.p_.scale * (sum * owner.factor_ + bias));
    }

    const RowBlock& owner;
    int64_t place;
    float bias, onto;
  };

  [[nodiscard]] PALMETTE_DEVICE Quad& input(int quad) const {
    return shared_memory<Quad>(kInputsAt)[kForm == Form::kDense ? spread_place(quad) : quad];
  }

  [[nodiscard]] PALMETTE_DEVICE int spare_at() const { return RowProduct::spare_at(width_); }

  [[nodiscard]] PALMETTE_DEVICE float inverse_deviation(float squares) const {
    return 1 / sqrtf(over_block(squares, Plus()) / static_cast<float>(w_.inputs) + p_.epsilon);
  }

  PALMETTE_DEVICE void centre_and_scale() const {
    const auto sum_of = [&](auto term) {
      float sum = 0;
      for (int q = thread_index(); q < w_.inputs / kQuad; q += thread_count()) {
        for (const float x : input(q).values) sum += term(x);
      }
      return sum;
    };
    const float mean = over_block(sum_of([](float x) { return x; }), Plus()) / static_cast<float>(w_.inputs);
    const float inverse = inverse_deviation(sum_of([&](float x) { return (x - mean) * (x - mean); }));
    for (int q = thread_index(); q < w_.inputs / kQuad; q += thread_count()) {
      const Quad weight = load_quad(p_.norm_weight, q, 1), bias = load_quad(p_.norm_bias, q);
      for (int i = 0; i < kQuad; ++i) input(q)[i] = (input(q)[i] - mean) * inverse * weight[i] + bias[i];
    }
  }

  PALMETTE_DEVICE void round_inputs() const {
    for (int q = thread_index(); (q - lane_index()) * kQuad < w_.inputs; q += thread_count()) {
      const CodedQuad x(w_, input(q), q);
      shared_memory<uint32_t>(spare_at())[q] = x.bytes;
      if (q % (kGroup / kQuad) == 0) shared_memory<float>(spare_at() + width_)[q / (kGroup / kQuad)] = x.step;
    }
  }

  /// A lane's sums for its two outputs of a strip, over every so many groups. All eight rows of the products are alike.
  template <int kBits>
  PALMETTE_DEVICE void add_groups(const Strip& strip, int first_group, int stride, float* sums) const {
    constexpr int kAtOnce = 3;
    const auto table = element<Chunk>(w_.levels, 0);
    for (int first = first_group; first < groups_of(w_); first += kAtOnce * stride) {
      Tile<kBits> tiles[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * stride < groups_of(w_)) tiles[i] = {w_, strip, first + i * stride};
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int group = first + i * stride;
        if (group >= groups_of(w_)) break;
        Chunk operands[2];
        tiles[i].decode(table, operands);
        const QuadOf<int> products =
            tile_products(operands, shared_memory<Chunk>(spare_at())[4 * group + lane_index() % 4]);
        const float step = shared_memory<float>(spare_at() + width_)[group];
        for (int own = 0; own < 2; ++own)
          sums[own] = fmaf(static_cast<float>(products[2 * own]), tiles[i].step(own) * step, sums[own]);
      }
    }
  }

  /// In rounds. If there are fewer strips than warps, some warps share out the groups of each.
  PALMETTE_DEVICE void multiply_strips() const {
    float* const shared = shared_memory<float>(kSumsAt);
    for (int first = begin_; first < end_; first += warp_count()) {
      const int strips = Least()(end_ - first, warp_count()), sharing = warp_count() / strips;
      const int output = Least()(first * kStrip + thread_index(), Least()((first + strips) * kStrip, w_.outputs) - 1);
      const Result result(*this, output);
      const float scale = load(w_.scales, output);
      if (warp_index() < strips * sharing) {
        const Strip strip(w_, first + warp_index() / sharing);
        float sums[2] = {};
        strip.with_bits([&]<int kBits>() { add_groups<kBits>(strip, warp_index() % sharing, sharing, sums); });
        if (lane_index() % 2 == 0)
          shared[warp_index() * kStrip + lane_index() / 2] = lane_index() % 4 == 0 ? sums[0] : sums[1];
      }
      sync_block();
      if (output == first * kStrip + thread_index()) {
        float sum = 0;
        for (int i = 0; i < sharing; ++i)
          sum += shared[(thread_index() / kStrip * sharing + i) * kStrip + thread_index() % kStrip];
        result.write(sum * scale);
      }
      sync_block();
    }
  }

  const RowProduct& p_;
  const Matrix& w_;
  int width_, layer_ = 0;
  int begin_, end_;  // Its outputs, or for codes its strips.
  int64_t first_out_;
  float factor_ = 1;
};

template <int kKind>
PALMETTE_HALF_KERNEL(RowProduct::kMostWarps* kWarp)
void multiply_rows_kernel(PALMETTE_CONSTANT RowProduct p, PALMETTE_CONSTANT Shares shares) {
  allow_next();
  if (given(p.choices)) wait_for_previous();
  RowBlock<kKind> own(p, shares);
  if (!own.has_its_kind()) return wait_for_previous();
  own.fetch_ahead();
  wait_for_previous();
  own.enter();
  own.multiply();
}

template <int... kKind>
constexpr auto rows_kernels(std::integer_sequence<int, kKind...> /*kinds*/) {
  return std::array{multiply_rows_kernel<kKind>...};
}

/// A block for each processor, which leaves half of that to the next kernel.
void multiply_rows(const Queue& queue, const RowProduct& p) {
  Shares shares{};
  for (int i = 0; i < p.layer_count; ++i) shares.outputs[i + 1] = shares.outputs[i] + p.layers[i].outputs;
  const int outputs = shares.outputs[p.layer_count], all = processors(queue.device);
  const int64_t blocks = std::min(p.rows > 1 ? divide_up(2 * all, p.rows) : all, divide_up(outputs, 4));
  for (int i = 1; i <= p.layer_count; ++i)
    shares.blocks[i] =
        std::max(shares.blocks[i - 1] + 1, static_cast<int>((blocks * shares.outputs[i] + outputs / 2) / outputs));
  const int inputs = p.layers[0].inputs, threads = threads_for(inputs, RowProduct::kMostWarps * kWarp);
  uint32_t kinds = p.chosen_kinds;
  for (int i = 0; i < p.layer_count; ++i) kinds |= 1U << p.layers[i].kind();
  for (int kind = 0; const auto kernel : rows_kernels(std::make_integer_sequence<int, Matrix::kKinds>())) {
    if ((kinds >> kind++ & 1) != 0)
      launch(kernel, queue, {shares.blocks[p.layer_count], p.rows, threads, RowProduct::shared_bytes(inputs), true}, p,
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

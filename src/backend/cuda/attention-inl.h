// Attention for one more token. A block takes one head and a split of the keys so far. A run of its lanes takes a key,
// with eight channels in each lane, and keeps the largest score that it has seen and its sums relative to that.
#pragma once

#include "backend/cuda/loops-inl.h"

namespace palmette::gpu {
namespace {

constexpr int kChannels = 8, kAttendingThreads = 512;

/// The logarithm of the lanes that take a key.
constexpr int lane_bits(int width) {
  int bits = 0;
  while (kChannels << bits < width) ++bits;
  return bits;
}

/// Every thread of the block calls each of its functions.
class HeadSplit {
 public:
  PALMETTE_DEVICE HeadSplit(const NextAttention& a, int bits)
      : a_(a),
        bits_(bits),
        row_(static_cast<int>(block_down())),
        head_(static_cast<int>(block_across()) / a.splits),
        key_head_(head_ / (a.heads / a.key_heads)),
        position_(static_cast<int>(element<int64_t>(a.positions, row_))) {
    while (row_ >= a.caches[cache_].end_row) ++cache_;
    const int64_t own_row = row_ - (cache_ > 0 ? a.caches[cache_ - 1].end_row : 0);
    first_key_ = (own_row * a.key_heads + key_head_) * cache().capacity;
    const int seen = static_cast<int>(Least()(int64_t{position_ + 1}, a.window)),
              each = (seen + a.splits - 1) / a.splits;
    begin_ = position_ + 1 - seen + static_cast<int>(block_across()) % a.splits * each;
    end_ = Least()(begin_ + each, position_ + 1);
    if (given(a.frequencies)) half_ = static_cast<int>(a.frequencies.bytes / int64_t{sizeof(float)});
    if (thread_index() >= 2 * half_) return;
    const float angle = static_cast<float>(position_) * element<float>(a.frequencies, thread_index() % half_);
    cosine_ = cosf(angle) * a.rotary_scale;
    sine_ = sinf(angle) * (thread_index() < half_ ? -a.rotary_scale : a.rotary_scale);
  }

  PALMETTE_DEVICE void fetch_ahead() const {
    const int64_t key = a_.width * (cache().keys.type == Type::kFloat32 ? 4 : 2);
    if (thread_index() != thread_count() - 1 || head_ % (a_.heads / a_.key_heads) != 0) return;
    for (const Buffer* store : {&cache().keys, &cache().values})
      prefetch(*store, (first_key_ + begin_) * key, Least()((end_ - begin_) * key, int64_t{64} << 10));
  }

  /// Leaves the query in shared memory. All the blocks that read the new key and value write them, to the same bits.
  PALMETTE_DEVICE void enter() const {
    const int own = thread_index(), partner = own >= 2 * half_ ? own : (own < half_ ? own + half_ : own - half_);
    if (own < a_.width) {
      const auto channel = [&](const NextAttention::Heads& x, int head, int i) {
        return load(x.values, row_ * x.stride + head * a_.width + i);
      };
      const auto turned = [&](const NextAttention::Heads& x, int head) {
        return channel(x, head, own) * cosine_ + channel(x, head, partner) * sine_;
      };
      const float query = turned(a_.q, head_), key = turned(a_.k, key_head_), value = channel(a_.v, key_head_, own);
      shared_memory<float>(kReductionBytes)[own] = query * a_.scale;
      if (begin_ <= position_ && position_ < end_) {
        store(cache().keys, (first_key_ + position_) * a_.width + own, key);
        store(cache().values, (first_key_ + position_) * a_.width + own, value);
      }
    }
    sync_block();
  }

  template <Type kType>
  PALMETTE_DEVICE void attend() {
    constexpr int kChunks = kChannels / kInChunk<kType>, kAtOnce = 2 / kChunks;
    const int keys = thread_count() >> bits_, own_key = thread_index() >> bits_;
    const int channel = (thread_index() & ((1 << bits_) - 1)) * kChannels, in_key = a_.width / kInChunk<kType>;
    const int own_end = channel < a_.width ? end_ - own_key : 0, warp_end = end_ - (warp_index() * kWarp >> bits_);
    const Buffer key_store = cache().keys, value_store = cache().values;
    const int64_t start = (first_key_ + own_key) * in_key + channel / kInChunk<kType>;
    Quad query[2] = {};
    for (int i = 0; i < 2 && channel < a_.width; ++i)
      query[i] = shared_memory<Quad>(kReductionBytes)[channel / kQuad + i];
    for (int first = begin_; first < warp_end; first += kAtOnce * keys) {
      Chunk k[kAtOnce][kChunks] = {}, v[kAtOnce][kChunks] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce * kChunks; ++i) {
        const int key = first + i / kChunks * keys;
        if (key >= own_end) continue;
        k[i / kChunks][i % kChunks] = element<Chunk>(key_store, start + key * in_key + i % kChunks);
        v[i / kChunks][i % kChunks] = element<Chunk>(value_store, start + key * in_key + i % kChunks);
      }
      float scores[kAtOnce] = {}, peak = peak_;
#pragma unroll
      for (int i = 0; i < kAtOnce * kChannels; ++i)
        scores[i / kChannels] = fmaf(query[i / kQuad % 2][i % kQuad], number_in<kType>(k[i / kChannels], i % kChannels),
                                     scores[i / kChannels]);
#pragma unroll 1
      for (int distance = 1; distance >> bits_ == 0; distance *= 2) {
        for (float& score : scores) score += shuffle(score, lane_index() ^ distance);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (a_.cap > 0) scores[i] = tanhf(scores[i] / a_.cap) * a_.cap;
        if (first + i * keys >= own_end) scores[i] = -INFINITY;
        peak = fmaxf(peak, scores[i]);
      }
      rescale(peak);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float weight = exponential(scores[i] - peak);
        for (int j = 0; j < kChannels; ++j) sums_[j] = fmaf(weight, number_in<kType>(v[i], j), sums_[j]);
        sums_[kChannels] += weight;
      }
    }
  }

  /// Joins the lanes' sums. A split leaves them with their total weight and their largest score.
  PALMETTE_DEVICE void leave() {
    const int stride = a_.width + kQuad;
    rescale(over_warp(peak_, Most()));
#pragma unroll 1
    for (int distance = 1 << bits_; distance < kWarp; distance *= 2) {
      for (float& sum : sums_) sum += shuffle(sum, lane_index() ^ distance);
    }
    float* const shared = shared_memory<float>(kReductionBytes) + a_.width;  // After the query, [warps, stride].
    Quad* const own = reinterpret_cast<Quad*>(shared + warp_index() * stride);
    for (int i = 0; i < 2 && lane_index() * kChannels < a_.width; ++i)
      own[2 * lane_index() + i] = {{sums_[4 * i], sums_[4 * i + 1], sums_[4 * i + 2], sums_[4 * i + 3]}};
    if (lane_index() == 0) own[a_.width / kQuad] = {{sums_[kChannels], peak_}};
    sync_block();
    if (warp_index() * kWarp >= a_.width) return;
    const float* const ending = shared + Least()(lane_index(), warp_count() - 1) * stride + a_.width;
    const float peak = over_warp(ending[1], Most()),
                factor = lane_index() < warp_count() ? exponential(ending[1] - peak) : 0;
    const float total = over_warp(factor * ending[0], Plus());
    float sum = 0;
#pragma unroll 4
    for (int warp = 0; warp < warp_count(); ++warp)
      sum = fmaf(shuffle(factor, warp), shared[warp * stride + Least()(thread_index(), a_.width)], sum);
    if (thread_index() >= a_.width) return;
    const int64_t place = int64_t{row_} * a_.heads * a_.splits + block_across();
    if (a_.splits == 1) return store(a_.out, place * a_.width + thread_index(), sum / total);
    element<float>(a_.partials, place * (a_.width + 2) + thread_index()) = sum;
    if (thread_index() < 2)
      element<float>(a_.partials, place * (a_.width + 2) + a_.width + thread_index()) =
          thread_index() == 0 ? total : peak;
  }

  [[nodiscard]] PALMETTE_DEVICE const NextAttention::Cache& cache() const { return a_.caches[cache_]; }

 private:
  PALMETTE_DEVICE void rescale(float peak) {
    const float factor = exponential(peak_ - peak);
    for (float& sum : sums_) sum *= factor;
    peak_ = peak;
  }

  const NextAttention& a_;
  int bits_;  // The lane_bits.
  int row_, head_, key_head_, position_, cache_ = 0;
  int64_t first_key_;  // Of its key head, among all those of the cache.
  int begin_, end_;
  int half_ = 0;  // Of the channels that are turned.
  float cosine_ = 1, sine_ = 0;
  float peak_ = -3e38F, sums_[kChannels + 1] = {};  // The last is that of the weights.
};

template <Type kType>
PALMETTE_HALF_KERNEL(kAttendingThreads)
void attend_next_kernel(PALMETTE_CONSTANT NextAttention a, int bits) {
  HeadSplit split(a, bits);
  split.fetch_ahead();
  wait_for_previous();
  allow_next();  // Any sooner, and the next blocks would crowd the processors that the last kernel leaves first.
  split.enter();
  split.attend<kType>();
  split.leave();
}

/// A block for each head, and a thread for each channel.
PALMETTE_KERNEL void join_splits_kernel(PALMETTE_CONSTANT NextAttention a) {
  allow_next();
  wait_for_previous();
  if (thread_index() >= a.width) return;
  const auto partial = [&](int split, int i) {
    return element<float>(a.partials, (block_across() * a.splits + split) * (a.width + 2) + i);
  };
  float peak = -INFINITY, sum = 0, total = 0;
  for (int split = 0; split < a.splits; ++split) peak = fmaxf(peak, partial(split, a.width + 1));
  for (int split = 0; split < a.splits; ++split) {
    const float factor = exponential(partial(split, a.width + 1) - peak);
    sum += factor * partial(split, thread_index());
    total += factor * partial(split, a.width);
  }
  store(a.out, block_across() * a.width + thread_index(), sum / total);
}

void attend_next(const Queue& queue, const NextAttention& a) {
  const Type type = a.caches[0].keys.type;
  const int for_channels = threads_for(2 * a.width, NextAttention::kWidest);
  int longest = 0;
  for (const NextAttention::Cache& cache : a.caches) longest = std::max(longest, cache.capacity / a.splits);
  // Many short splits fill the GPU by themselves, and their blocks are quicker to end if they are small.
  const bool are_many = a.rows * a.heads > 2 * processors(queue.device) && longest <= 1024;
  const int threads =
      std::max(for_channels, threads_for((longest << lane_bits(a.width)) / 2, kAttendingThreads / (are_many ? 4 : 1)));
  launch(type == Type::kFloat32   ? attend_next_kernel<Type::kFloat32>
         : type == Type::kFloat16 ? attend_next_kernel<Type::kFloat16>
                                  : attend_next_kernel<Type::kBFloat16>,
         queue,
         {a.heads * a.splits, a.rows, threads,
          kReductionBytes + (threads / kWarp + 1) * (a.width + kQuad) * int64_t{sizeof(float)}, true},
         a, lane_bits(a.width));
  if (a.splits > 1) launch(join_splits_kernel, queue, {a.rows * a.heads, 1, for_channels, 0, true}, a);
}

}  // namespace
}  // namespace palmette::gpu

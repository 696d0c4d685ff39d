// Attention for one more token. A block takes one head and a split of the keys so far. A run of its lanes takes a key,
// with eight channels in each lane, and keeps the largest score that it has seen and its sums relative to that.
#pragma once

#include "backend/cuda/loops-inl.h"

namespace palmette::gpu {
namespace {

constexpr int kChannels = 8, kAttendingThreads = 512;

/// The lanes that take a key.
constexpr int lanes_for(int width) {
  int lanes = 1;
  while (lanes * kChannels < width) lanes *= 2;
  return lanes;
}

/// Every thread of the block calls each of its functions.
class HeadSplit {
 public:
  PALMETTE_DEVICE explicit HeadSplit(const NextAttention& a)
      : a_(a),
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
    if (head_ % (a_.heads / a_.key_heads) != 0) return;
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
    constexpr int kChunks = kChannels / kInChunk<kType>, kAtOnce = kChunks == 1 ? 3 : 1;
    const int lanes = lanes_for(a_.width), keys = thread_count() / lanes, channel = thread_index() % lanes * kChannels;
    float query[kChannels];
    for (int i = 0; i < kChannels; ++i)
      query[i] = channel < a_.width ? shared_memory<float>(kReductionBytes)[channel + i] : 0;
    for (int first = begin_; first < end_; first += kAtOnce * keys) {
      const auto key_of = [&](int i) { return first + i * keys + thread_index() / lanes; };
      Chunk k[kAtOnce][kChunks] = {}, v[kAtOnce][kChunks] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce * kChunks; ++i) {
        if (key_of(i / kChunks) >= end_ || channel >= a_.width) continue;
        const int64_t place = ((first_key_ + key_of(i / kChunks)) * a_.width + channel) / kInChunk<kType> + i % kChunks;
        k[i / kChunks][i % kChunks] = element<Chunk>(cache().keys, place);
        v[i / kChunks][i % kChunks] = element<Chunk>(cache().values, place);
      }
      float scores[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce * kChannels; ++i)
        scores[i / kChannels] =
            fmaf(query[i % kChannels], number_in<kType>(k[i / kChannels], i % kChannels), scores[i / kChannels]);
      for (int distance = lanes / 2; distance > 0; distance /= 2) {
        for (float& score : scores) score += shuffle(score, lane_index() ^ distance);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (key_of(i) < end_) take<kType>(a_.cap > 0 ? tanhf(scores[i] / a_.cap) * a_.cap : scores[i], v[i]);
      }
    }
  }

  /// Joins the lanes' sums. A split leaves them with their total weight and their largest score.
  PALMETTE_DEVICE void leave() {
    const int lanes = lanes_for(a_.width), stride = a_.width + 1;
    const float peak = over_block(peak_, Most());
    rescale(peak);
    for (int distance = lanes; distance < kWarp; distance *= 2) {
      for (float& sum : sums_) sum += shuffle(sum, lane_index() ^ distance);
    }
    float* const shared = shared_memory<float>(kReductionBytes);  // [warps, width + 1]
    for (int i = 0; i < kChannels && lane_index() * kChannels < a_.width; ++i)
      shared[warp_index() * stride + lane_index() * kChannels + i] = sums_[i];
    if (lane_index() == 0) shared[warp_index() * stride + a_.width] = sums_[kChannels];
    sync_block();
    if (thread_index() >= a_.width) return;
    float sum = 0, total = 0;
    for (int warp = 0; warp < warp_count(); ++warp) {
      sum += shared[warp * stride + thread_index()];
      total += shared[warp * stride + a_.width];
    }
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

  template <Type kType>
  PALMETTE_DEVICE void take(float score, const Chunk* value) {
    rescale(fmaxf(peak_, score));
    const float weight = exponential(score - peak_);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) sums_[i] = fmaf(weight, number_in<kType>(value, i), sums_[i]);
    sums_[kChannels] += weight;
  }

  const NextAttention& a_;
  int row_, head_, key_head_, position_, cache_ = 0;
  int64_t first_key_;  // Of its key head, among all those of the cache.
  int begin_, end_;
  int half_ = 0;  // Of the channels that are turned.
  float cosine_ = 1, sine_ = 0;
  float peak_ = -3e38F, sums_[kChannels + 1] = {};  // The last is that of the weights.
};

template <Type kType>
PALMETTE_HALF_KERNEL(kAttendingThreads)
void attend_next_kernel(PALMETTE_CONSTANT NextAttention a) {
  HeadSplit split(a);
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
      std::max(for_channels, threads_for(longest * lanes_for(a.width) / 2, kAttendingThreads / (are_many ? 4 : 1)));
  launch(type == Type::kFloat32   ? attend_next_kernel<Type::kFloat32>
         : type == Type::kFloat16 ? attend_next_kernel<Type::kFloat16>
                                  : attend_next_kernel<Type::kBFloat16>,
         queue,
         {a.heads * a.splits, a.rows, threads,
          kReductionBytes + threads / kWarp * (a.width + 1) * int64_t{sizeof(float)}, true},
         a);
  if (a.splits > 1) launch(join_splits_kernel, queue, {a.rows * a.heads, 1, for_channels, 0, true}, a);
}

}  // namespace
}  // namespace palmette::gpu

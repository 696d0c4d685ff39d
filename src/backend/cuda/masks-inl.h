// Choosing the largest magnitudes without a sort, and SparseGPT's sweep.
#pragma once

#include "backend/cuda/loops-inl.h"

namespace palmette::gpu {
namespace {

/// A magnitude as an integer that has the same order.
PALMETTE_DEVICE uint32_t key_of(float x) { return bits_of(x) & 0x7FFFFFFF; }

/// A thread for each entry of a short group, which counts the entries that come before it.
PALMETTE_KERNEL void rank_kernel(Selection s) {
  const int64_t own = global_index(), first = own / s.group * s.group;
  if (own >= s.groups * s.group) return;
  const uint32_t key = key_of(element<float>(s.x, own));
  int ahead = 0;
  for (int64_t i = first; i < first + s.group; ++i) {
    const uint32_t other = key_of(element<float>(s.x, i));
    ahead += other > key || (other == key && i < own) ? 1 : 0;
  }
  element<bool>(s.mask, own) = ahead < s.keep;
}

/// A block's part of a long group. The least key that is kept is found a byte at a time: each pass counts, by their
/// next byte, the keys that begin as it does.
struct Slice {
  static constexpr int kCounts = Selection::kPasses * Selection::kBins;

  PALMETTE_DEVICE Slice(const Selection& s, int passes) : wanted(static_cast<int>(s.keep)) {
    const int64_t slices = (s.group + Selection::kSlice - 1) / Selection::kSlice, group = block_across() / slices;
    number = block_across() % slices;
    begin = group * s.group + number * Selection::kSlice;
    end = Least()(begin + Selection::kSlice, (group + 1) * s.group);
    counts = group * (kCounts + slices);
    for (int pass = 0; pass < passes; ++pass) narrow(s, pass);
  }

  /// Finds the bin in which the counts, taken from the top, reach `wanted`. Each lane looks at a few bins.
  PALMETTE_DEVICE void narrow(const Selection& s, int pass) {
    constexpr int kEach = Selection::kBins / kWarp;
    const int64_t bins = counts + int64_t{pass} * Selection::kBins;
    int bin = Selection::kBins - 1 - lane_index() * kEach, own = 0;
    for (int i = 0; i < kEach; ++i) own += element<int>(s.counts, bins + bin - i);
    int above = sum_before(own);
    const int holder = count_bits(vote(above + own < wanted));
    for (; lane_index() == holder && above + element<int>(s.counts, bins + bin) < wanted; --bin)
      above += element<int>(s.counts, bins + bin);
    cut = cut << 8 | static_cast<uint32_t>(shuffle(bin, holder));
    wanted -= shuffle(above, holder);
  }

  int64_t number, begin, end;
  int64_t counts;    ///< Where its group's begin.
  uint32_t cut = 0;  ///< The bytes found so far.
  int wanted;        ///< How many of the keys that begin with them are kept.
};

PALMETTE_KERNEL void histogram_kernel(Selection s, int pass) {
  const Slice slice(s, pass);
  int* const bins = shared_memory<int>();
  const int shift = 8 * (Selection::kPasses - 1 - pass);
  for (int bin = thread_index(); bin < Selection::kBins; bin += thread_count()) bins[bin] = 0;
  sync_block();
  for (int64_t i = slice.begin + thread_index(); i < slice.end; i += thread_count()) {
    const uint32_t leading = key_of(element<float>(s.x, i)) >> shift;
    if (leading >> 8 == slice.cut) atomic_add(bins[leading & 0xFF], 1);
  }
  sync_block();
  for (int bin = thread_index(); bin < Selection::kBins; bin += thread_count()) {
    if (bins[bin] > 0) atomic_add(element<int>(s.counts, slice.counts + pass * Selection::kBins + bin), bins[bin]);
  }
}

/// Marks the keys above the cut, and counts those that equal it.
PALMETTE_KERNEL void mark_kernel(Selection s) {
  const Slice slice(s, Selection::kPasses);
  int ties = 0;
  for (int64_t i = slice.begin + thread_index(); i < slice.end; i += thread_count()) {
    const uint32_t key = key_of(element<float>(s.x, i));
    element<bool>(s.mask, i) = key > slice.cut;
    ties += key == slice.cut ? 1 : 0;
  }
  ties = over_block(ties, Plus());
  if (thread_index() == 0) element<int>(s.counts, slice.counts + Slice::kCounts + slice.number) = ties;
}

/// A warp for each slice marks the first of the ties. There is usually one, so most have nothing to do.
PALMETTE_KERNEL void ties_kernel(Selection s) {
  const Slice slice(s, Selection::kPasses);
  const int64_t ties = slice.counts + Slice::kCounts;
  const int own = element<int>(s.counts, ties + slice.number);
  if (own == 0) return;
  int earlier = 0;
  for (int64_t other = lane_index(); other < slice.number; other += kWarp)
    earlier += element<int>(s.counts, ties + other);
  int left = Least()(own, slice.wanted - over_warp(earlier, Plus()));
  for (int64_t first = slice.begin; left > 0; first += kWarp) {
    const int64_t i = first + lane_index();
    const bool tied = i < slice.end && key_of(element<float>(s.x, i)) == slice.cut;
    const uint32_t votes = vote(tied);
    if (tied && count_bits(votes & lanes_before()) < left) element<bool>(s.mask, i) = true;
    left -= count_bits(votes);
  }
}

void select(const Queue& queue, const Selection& s) {
  if (s.group <= Selection::kLongestRanked) return launch(rank_kernel, queue, {divide_up(s.groups * s.group, 256)}, s);
  const int64_t blocks = s.groups * divide_up(s.group, Selection::kSlice);
  const int threads = threads_for(divide_up(s.group, 8), 256);
  for (int pass = 0; pass < Selection::kPasses; ++pass)
    launch(histogram_kernel, queue, {blocks, 1, threads, Selection::kBins * sizeof(int)}, s, pass);
  launch(mark_kernel, queue, {blocks, 1, threads, kReductionBytes}, s);
  launch(ties_kernel, queue, {blocks, 1, kWarp}, s);
}

/// A thread for each row, which it holds in shared memory. All read the same entry of U at a time.
PALMETTE_KERNEL void compensate_kernel(Compensation c) {
  const int64_t row = global_index(), first = row * c.size;
  if (row >= c.rows) return;
  float* const w = shared_memory<float>() + thread_index();  // Its entries are kWarp apart.
  const auto score = [&](int64_t j) { return key_of(w[j * kWarp] * element<float>(c.scale, j)); };
  for (int64_t j = 0; j < c.size; ++j) w[j * kWarp] = element<float>(c.weight, first + j);
  for (int64_t j = 0; j < c.size; ++j) {
    for (int64_t own = j; c.group > 0 && j % c.group == 0 && own < j + c.group; ++own) {
      int ahead = 0;
      for (int64_t i = j; i < j + c.group; ++i)
        ahead += score(i) > score(own) || (score(i) == score(own) && i < own) ? 1 : 0;
      element<bool>(c.mask, first + own) = ahead < c.keep;
    }
    const bool kept = element<bool>(c.mask, first + j);
    const float error = kept ? 0 : w[j * kWarp] / element<float>(c.upper, j * c.size + j);
    for (int64_t i = j + 1; i < c.size; ++i) w[i * kWarp] -= error * element<float>(c.upper, j * c.size + i);
    element<float>(c.weight, first + j) = kept ? w[j * kWarp] : 0;
  }
}

void compensate(const Queue& queue, const Compensation& c) {
  launch(compensate_kernel, queue, {divide_up(c.rows, kWarp), 1, kWarp, c.size * kWarp * int64_t{sizeof(float)}}, c);
}

}  // namespace
}  // namespace palmette::gpu

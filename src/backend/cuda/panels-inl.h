// Packed matrices, decoded in registers. A warp takes a run of 32 inputs of one panel, and each lane two of the panel's
// 64 outputs, so that the warp reads the stream of values in order.
#pragma once

#include "backend/cuda/loops-inl.h"

namespace palmette::gpu {
namespace {

constexpr int kRunsInSplit = Panels::kSplit / kWarp;

/// One input of a panel: the two halves of its mask, and where its values begin within the run.
struct alignas(kAlignment) Line {
  uint32_t low, high;
  int offset;
};

/// A warp's run of inputs. Its lanes first find one line each, and leave them in shared memory for all.
class Run {
 public:
  static constexpr int64_t kSharedBytes = Panels::kSplit * sizeof(Line);

  PALMETTE_DEVICE Run(const Panels& w, int64_t panel) : w_(w), lines_(shared_memory<Line>() + warp_index() * kWarp) {
    const int64_t run = block_down() * kRunsInSplit + warp_index();
    first_input = run * kWarp;
    inputs = static_cast<int>(Most()(int64_t{0}, Least()(int64_t{kWarp}, w.inputs - first_input)));
    output = panel * Panels::kWidth + lane_index();
    if (inputs == 0) return;
    uint64_t mask = lane_index() < inputs ? ~uint64_t{0} : 0;
    if (given(w.masks) && mask != 0) mask = element<uint64_t>(w.masks, panel * w.inputs + first_input + lane_index());
    const auto low = static_cast<uint32_t>(mask), high = static_cast<uint32_t>(mask >> kWarp);
    lines_[lane_index()] = {low, high, sum_before(count_bits(low) + count_bits(high))};
    start_ = given(w.masks) ? element<int64_t>(w.starts, panel * ((w.inputs + kWarp - 1) / kWarp) + run)
                            : (panel * w.inputs + first_input) * Panels::kWidth;
    if (given(w.scales)) {
      const int64_t group = panel * ((w.inputs + w.group - 1) / w.group) + first_input / w.group;
      low_scale = load(w.scales, group * Panels::kWidth + lane_index());
      high_scale = load(w.scales, group * Panels::kWidth + kWarp + lane_index());
    }
    sync_warp();
  }

  struct Pair {
    float low, high;
  };

  /// This lane's two values for an input of the run, before their scales.
  [[nodiscard]] PALMETTE_DEVICE Pair operator[](int input) const {
    const Line line = lines_[input];
    const auto value = [&](uint32_t mask, int offset) {
      return (mask >> lane_index() & 1) != 0 ? load(w_.values, start_ + offset + count_bits(mask & lanes_before())) : 0;
    };
    return {value(line.low, line.offset), value(line.high, line.offset + count_bits(line.low))};
  }

  int64_t first_input;
  int inputs;
  int64_t output;  ///< This lane's first; its second is kWarp further.
  float low_scale = 1, high_scale = 1;

 private:
  const Panels& w_;
  Line* lines_;
  int64_t start_ = 0;
};

/// A block multiplies one panel's split of the inputs by at most kRows rows, from `first` on.
template <int kRows>
PALMETTE_DEVICE void multiply_split(const PanelProduct& p, int64_t panel, int64_t first) {
  const Panels& w = p.weight;
  const Run run(w, panel);
  const int64_t rows = Least()(int64_t{kRows}, p.rows - first);
  float *const inputs = shared_memory<float>(Run::kSharedBytes), *const sums = inputs + Panels::kSplit * kRows;
  float* const x = inputs + warp_index() * kWarp * kRows;
  for (int row = 0; row < kRows; ++row) {
    const bool exists = row < rows && lane_index() < run.inputs;
    x[lane_index() * kRows + row] = exists ? load(p.x, (first + row) * w.inputs + run.first_input + lane_index()) : 0;
  }
  sync_warp();
  float low[kRows] = {}, high[kRows] = {};
#pragma unroll 8
  for (int input = 0; input < run.inputs; ++input) {
    const Run::Pair values = run[input];
    for (int row = 0; row < kRows; ++row) {
      low[row] = fmaf(values.low, x[input * kRows + row], low[row]);
      high[row] = fmaf(values.high, x[input * kRows + row], high[row]);
    }
  }
  for (int row = 0; row < kRows; ++row) {
    float* const own = sums + (warp_index() * kRows + row) * Panels::kWidth + lane_index();
    own[0] = low[row] * run.low_scale;
    own[kWarp] = high[row] * run.high_scale;
  }
  sync_block();
  for (int64_t i = thread_index(); i < rows * Panels::kWidth; i += thread_count()) {
    const int64_t row = first + i / Panels::kWidth, output = panel * Panels::kWidth + i % Panels::kWidth;
    float sum = 0;
    for (int warp = 0; warp < warp_count(); ++warp) sum += sums[warp * kRows * Panels::kWidth + i];
    if (output < w.outputs) element<float>(p.partials, (block_down() * p.rows + row) * w.outputs + output) = sum;
  }
}

template <int kRows>
PALMETTE_KERNEL void multiply_panels_kernel(PanelProduct p) {
  multiply_split<kRows>(p, block_across(), 0);
}

/// Neighbouring blocks take the same panel for different rows, so that a cache serves those that choose alike.
PALMETTE_KERNEL void multiply_routed_kernel(RoutedProduct r) {
  const int64_t row = block_across() % r.rows;
  const Panels weight = element<Panels>(r.matrices, element<int64_t>(r.chosen, row));
  multiply_split<1>({weight, r.x, {}, r.out, r.partials, r.rows}, block_across() / r.rows, row);
}

/// Adds the splits in order, so that the result does not depend on which block ran first.
PALMETTE_KERNEL void add_splits_kernel(PanelProduct p) {
  const int64_t i = global_index(), size = p.rows * p.weight.outputs;
  if (i >= size) return;
  float sum = given(p.bias) ? load(p.bias, i % p.weight.outputs) : 0;
  for (int64_t split = 0; split * Panels::kSplit < p.weight.inputs; ++split)
    sum += element<float>(p.partials, split * size + i);
  store(p.out, i, sum);
}

constexpr Grid grid_of(const Panels& w, int64_t rows) {
  return {divide_up(w.outputs, Panels::kWidth), divide_up(w.inputs, Panels::kSplit),
          threads_for(2 * w.inputs, Panels::kSplit),
          Run::kSharedBytes + rows * (Panels::kSplit + kRunsInSplit * Panels::kWidth) * int64_t{sizeof(float)}};
}

void multiply_panels(const Queue& queue, const PanelProduct& p) {
  constexpr int kMost = PanelProduct::kMostRows;
  if (p.rows == 1) {
    launch(multiply_panels_kernel<1>, queue, grid_of(p.weight, 1), p);
  } else {
    launch(multiply_panels_kernel<kMost>, queue, grid_of(p.weight, kMost), p);
  }
  launch(add_splits_kernel, queue, {divide_up(p.rows * p.weight.outputs, 256)}, p);
}

void multiply_routed(const Queue& queue, const RoutedProduct& r) {
  const PanelProduct sums{{{}, {}, {}, {}, r.outputs, r.inputs, 0}, r.x, {}, r.out, r.partials, r.rows};
  Grid grid = grid_of(sums.weight, 1);
  grid.across *= r.rows;
  launch(multiply_routed_kernel, queue, grid, r);
  launch(add_splits_kernel, queue, {divide_up(r.rows * r.outputs, 256)}, sums);
}

PALMETTE_KERNEL void expand_panels_kernel(PanelExpansion e) {
  const Run run(e.weight, block_across());
  const int64_t outputs = e.weight.outputs;
  for (int input = 0; input < run.inputs; ++input) {
    const Run::Pair values = run[input];
    const int64_t place = (run.first_input + input) * outputs + run.output;
    if (run.output < outputs) store(e.out, place, values.low * run.low_scale);
    if (run.output + kWarp < outputs) store(e.out, place + kWarp, values.high * run.high_scale);
  }
}

void expand_panels(const Queue& queue, const PanelExpansion& e) {
  launch(expand_panels_kernel, queue, grid_of(e.weight, 0), e);
}

}  // namespace
}  // namespace palmette::gpu

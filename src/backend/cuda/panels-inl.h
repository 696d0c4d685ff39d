// Packed matrices, decoded in registers. A warp takes a run of 32 inputs of one panel, and each lane two of the panel's
// 64 outputs, so that the warp reads the stream of values in order.
#pragma once

#include "backend/cuda/codes-inl.h"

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

  /// This lane's input of the run, in the row of x that begins at `start`.
  [[nodiscard]] PALMETTE_DEVICE float own_input(const Buffer& x, int64_t start) const {
    return lane_index() < inputs ? load(x, start + first_input + lane_index()) : 0;
  }

  /// Calls visit(input, low, high) with this lane's two values for each input of the run, before their scales.
  template <class Visit>
  PALMETTE_DEVICE void for_each(Visit visit) const {
    const auto value = [&](uint32_t mask, int offset) {
      return (mask >> lane_index() & 1) != 0 ? load(w_.values, start_ + offset + count_bits(mask & lanes_before())) : 0;
    };
#pragma unroll 8
    for (int input = 0; input < inputs; ++input) {
      const Line line = lines_[input];
      visit(input, value(line.low, line.offset), value(line.high, line.offset + count_bits(line.low)));
    }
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

/// The same for codes, where a run is half of a group.
class CodedRun {
 public:
  static constexpr int kGroup = CodedPanel::kGroup;

  PALMETTE_DEVICE CodedRun(const Panels& w, int64_t panel)
      : first_input((block_down() * kRunsInSplit + warp_index()) * kWarp),
        output(panel * Panels::kWidth + lane_index()),
        w_(w),
        codes_(w, panel) {
    if (first_input >= codes_.groups * kGroup) return;
    low_scale = codes_.scale_of(output, first_input / kGroup);
    high_scale = codes_.scale_of(output + kWarp, first_input / kGroup);
  }

  [[nodiscard]] PALMETTE_DEVICE float own_input(const Buffer& x, int64_t start) const {
    return rotated_input(w_, x, start, first_input + lane_index());
  }

  template <class Visit>
  PALMETTE_DEVICE void for_each(Visit visit) const {
    if (first_input >= codes_.groups * kGroup) return;
#pragma unroll
    for (int input = 0; input < kWarp; input += 4) {
      const int line = static_cast<int>(first_input % kGroup + input) / 4;
      const uint32_t low = codes_.four_codes(output, first_input / kGroup, line),
                     high = codes_.four_codes(output + kWarp, first_input / kGroup, line);
      for (int i = 0; i < 4; ++i) {
        visit(input + i, static_cast<float>(codes_.level_of(low >> 8 * i & 0xFF)),
              static_cast<float>(codes_.level_of(high >> 8 * i & 0xFF)));
      }
    }
  }

  int64_t first_input, output;
  float low_scale = 0, high_scale = 0;

 private:
  const Panels& w_;
  CodedPanel codes_;
};

/// A block multiplies one panel's split of the inputs by at most kRows rows, from `first` on.
template <class AnyRun, int kRows>
PALMETTE_DEVICE void multiply_split(const PanelProduct& p, int64_t panel, int64_t first) {
  const Panels& w = p.weight;
  const AnyRun run(w, panel);
  const int64_t rows = Least()(int64_t{kRows}, p.rows - first);
  float *const inputs = shared_memory<float>(Run::kSharedBytes), *const sums = inputs + Panels::kSplit * kRows;
  float* const x = inputs + warp_index() * kWarp * kRows;
  for (int row = 0; row < kRows; ++row)
    x[lane_index() * kRows + row] = row < rows ? run.own_input(p.x, (first + row) * w.inputs) : 0;
  sync_warp();
  float low[kRows] = {}, high[kRows] = {};
  run.for_each([&](int input, float low_value, float high_value) {
    for (int row = 0; row < kRows; ++row) {
      low[row] = fmaf(low_value, x[input * kRows + row], low[row]);
      high[row] = fmaf(high_value, x[input * kRows + row], high[row]);
    }
  });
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

template <class AnyRun, int kRows>
PALMETTE_KERNEL void multiply_panels_kernel(PanelProduct p) {
  multiply_split<AnyRun, kRows>(p, block_across(), 0);
}

/// Neighbouring blocks take the same panel for different rows, so that a cache serves those that choose alike.
PALMETTE_KERNEL void multiply_routed_kernel(RoutedProduct r) {
  const int64_t row = block_across() % r.rows;
  const Panels weight = element<Panels>(r.matrices, element<int64_t>(r.chosen, row));
  const PanelProduct p{weight, r.x, {}, r.out, r.partials, r.rows};
  const int64_t panel = block_across() / r.rows;
  weight.bits > 0 ? multiply_split<CodedRun, 1>(p, panel, row) : multiply_split<Run, 1>(p, panel, row);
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
          threads_for(2 * divide_up(w.inputs, CodedRun::kGroup) * CodedRun::kGroup, Panels::kSplit),
          Run::kSharedBytes + rows * (Panels::kSplit + kRunsInSplit * Panels::kWidth) * int64_t{sizeof(float)}};
}

template <int kRows>
void multiply_splits(const Queue& queue, const PanelProduct& p) {
  launch(p.weight.bits > 0 ? multiply_panels_kernel<CodedRun, kRows> : multiply_panels_kernel<Run, kRows>, queue,
         grid_of(p.weight, kRows), p);
}

void multiply_panels(const Queue& queue, const PanelProduct& p) {
  p.rows == 1 ? multiply_splits<1>(queue, p) : multiply_splits<PanelProduct::kMostRows>(queue, p);
  launch(add_splits_kernel, queue, {divide_up(p.rows * p.weight.outputs, 256)}, p);
}

void multiply_routed(const Queue& queue, const RoutedProduct& r) {
  const PanelProduct sums{{{}, {}, {}, {}, r.outputs, r.inputs, 0}, r.x, {}, r.out, r.partials, r.rows};
  Grid grid = grid_of(sums.weight, 1);
  grid.across *= r.rows;
  launch(multiply_routed_kernel, queue, grid, r);
  launch(add_splits_kernel, queue, {divide_up(r.rows * r.outputs, 256)}, sums);
}

template <class AnyRun>
PALMETTE_KERNEL void expand_panels_kernel(PanelExpansion e) {
  const AnyRun run(e.weight, block_across());
  const int64_t outputs = e.weight.outputs;
  run.for_each([&](int input, float low, float high) {
    const int64_t place = (run.first_input + input) * outputs + run.output;
    if (run.output < outputs) store(e.out, place, low * run.low_scale);
    if (run.output + kWarp < outputs) store(e.out, place + kWarp, high * run.high_scale);
  });
}

void expand_panels(const Queue& queue, const PanelExpansion& e) {
  launch(e.weight.bits > 0 ? expand_panels_kernel<CodedRun> : expand_panels_kernel<Run>, queue, grid_of(e.weight, 0),
         e);
}

}  // namespace
}  // namespace palmette::gpu

#include "compress/rounding/scale_trials.h"

#include <ATen/ATen.h>

namespace palmette::compress {
namespace {

/// The least and the most that a good scale is of the covering one. With few levels it pays to clip.
std::pair<double, double> trial_range(const Grid& grid) {
  static constexpr std::array<std::pair<double, double>, 5> kByBits = {
      {{0.45, 1.1}, {0.68, 1.18}, {0.82, 1.22}, {0.88, 1.16}, {0.94, 1.14}}};
  return kByBits.at(std::min(grid.bits(), 6) - 2);
}

}  // namespace

Scaling covering(const Grid& grid, const at::Tensor& weights, int64_t along) {
  const at::Tensor low = weights.amin(along, true), high = weights.amax(along, true);
  if (!grid.offsets) return {at::where(high > -low, high, low) / grid.levels[0], at::zeros_like(low)};
  const at::Tensor start = grid.has_steps() ? low.clamp_max(0) : low;  // A span's offsets have one sign.
  return {(high - start) / grid.levels.back(), start};
}

Scaling trial_scalings(const Grid& grid, const at::Tensor& weights, int64_t count) {
  const auto [scale, offset] = covering(grid, weights, 0);
  if (count == 1) return {scale, offset};
  const auto [least, most] = trial_range(grid);
  const auto spread = [&](double first, double last, int64_t size) {
    return at::linspace(first, last, size, weights.options()).unsqueeze(1);
  };
  if (!grid.offsets) {
    const int64_t flipped = -grid.levels[0] == grid.levels.back() ? 0 : count * 3 / 8;
    const double wider = -grid.levels[0] / grid.levels.back();  // The far end then has the largest weight.
    const at::Tensor scales =
        at::cat({spread(least, most, count - flipped), spread(-least, -std::min(most, 1.05) * wider, flipped)}) * scale;
    return {scales, at::zeros_like(scales)};
  }
  // Each end moves by itself.
  const auto side = std::max<int64_t>(2, std::llround(std::sqrt(count)));
  const at::Tensor half = scale * (grid.levels.back() / 2), factors = spread(least, most, side);
  const at::Tensor below = factors.repeat({side, 1}), above = factors.expand({side, side}).reshape({-1, 1});
  return {(below + above) / 2 * scale, offset + (1 - below) * half};
}

RoundedMatrix blank_matrix(const Grid& grid, const at::Tensor& weight) {
  const int64_t outputs = weight.size(0), spans = grid.span > 0 ? weight.size(1) / grid.span : 1;
  const auto ones = [&] { return weight.new_ones({outputs, weight.size(1) / grid.group}, at::kChar); };
  RoundedMatrix matrix{.codes = weight.new_empty(weight.sizes(), at::kByte), .steps = ones()};
  Scaling units{weight.new_zeros({outputs, spans}), weight.new_zeros({outputs, spans})};
  if (grid.has_steps()) {
    // Feedback makes the weights larger. Room for that costs little if the steps are many.
    const double room = grid.highest_step > 100 ? 1.4 : (grid.bits() > 2 ? 1.1 : 0.9);
    const auto [scales, offsets] = covering(grid, weight.view({outputs, spans, -1, grid.group}), 3);
    units = {grid.stored(scales.abs().amax({2, 3}) * (room / grid.highest_step)),
             grid.stored(offsets.amin({2, 3}) * (room / grid.highest_step))};
  }
  matrix.scales = units.scales;
  if (grid.offsets) std::tie(matrix.offsets, matrix.offset_steps) = std::pair(units.offsets, ones());
  return matrix;
}

StoredScaling::StoredScaling(const Grid& grid, const Scaling& wanted, const Scaling& units)
    : numbers(wanted), effect(wanted) {
  for (const auto part : {&Scaling::scales, &Scaling::offsets}) {
    if (part == &Scaling::offsets && !grid.offsets) continue;
    if (grid.has_steps()) {
      numbers.*part = (wanted.*part / units.*part).nan_to_num_(0).round_().clamp_(grid.lowest_step, grid.highest_step);
      effect.*part = numbers.*part * units.*part;
    } else {
      effect.*part = numbers.*part = grid.stored(wanted.*part);
    }
  }
}

}  // namespace palmette::compress

#include "ops/packed/coded_panels.h"

#include <ATen/ATen.h>

#include <bit>

#include <span>
#include "backend/cpu/coded.h"
#include "core/require.h"
#include "ops/packed/rounding.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

using kernels::kCodedGroup;
using kernels::kCodedStrip;

constexpr int64_t kPlaneBytes = kCodedGroup * kCodedStrip / 8;  // One bit of each code of a tile.
constexpr int64_t kStoredLevels = 16;

/// The strips of a matrix, as the kernels take them.
class Strips {
 public:
  explicit Strips(const PanelMatrix::Parts& p)
      : first_{static_cast<int>(p.values.size(2) / kPlaneBytes), p.values.size(1), p.values.const_data_ptr<uint8_t>(),
               p.steps.const_data_ptr<int8_t>(), nullptr} {
    std::ranges::transform(std::span(p.levels.const_data_ptr<int8_t>(), kStoredLevels), levels_.begin(),
                           [](int8_t level) { return level + kernels::kLevelBias; });
  }

  [[nodiscard]] kernels::CodedStrip operator[](int64_t index) const {
    const int64_t tiles = index * first_.groups;
    return {first_.bits, first_.groups, first_.codes + tiles * first_.bits * kPlaneBytes,
            first_.steps + tiles * kCodedStrip, levels_.data()};
  }

 private:
  kernels::CodedStrip first_;
  std::array<uint8_t, kStoredLevels> levels_{};
};

}  // namespace

PanelMatrix pack_codes(const CodedWeights& w) {
  const int bits = std::countr_zero(static_cast<uint64_t>(w.levels.numel())), low = bits < 4 ? 2 : 4;
  const int64_t outputs = w.codes.size(0);
  const auto by_strip = [&](const at::Tensor& rows) {
    return at::constant_pad_nd(rows, {0, 0, 0, -outputs & (kCodedStrip - 1)}).unflatten(0, {-1, kCodedStrip});
  };
  const at::Tensor lines =
      by_strip(w.codes).unflatten(2, {-1, 4}).transpose(1, 2).reshape({-1, kCodedGroup * kCodedStrip});
  at::Tensor values = packed_bits(lines, 0, low, 4 * kCodedStrip);
  if (bits > low) values = at::cat({values, packed_bits(lines, low, bits - low, 4 * kCodedStrip)}, 1);
  const at::Tensor levels = at::zeros({kStoredLevels}, at::kChar);
  if (bits <= 4) levels.slice(0, 0, w.levels.numel()).copy_(w.levels);
  return PanelMatrix({.outputs = outputs,
                      .inputs = w.inputs,
                      .values = values.unflatten(0, {-1, w.steps.size(1)}),
                      .scales = by_strip(w.scales).squeeze(2).to(at::kBFloat16).contiguous(),
                      .group = kCodedGroup,
                      .steps = by_strip(w.steps).transpose(1, 2).contiguous(),
                      .levels = levels,
                      .input_scales = w.input_scales.to(at::kFloat).contiguous()});
}

int64_t coded_bytes(int bits, int64_t outputs, int64_t inputs) {
  const int64_t strips = divide_up(outputs, kCodedStrip), groups = divide_up(inputs, kCodedGroup);
  return strips * (groups * (bits * kPlaneBytes + kCodedStrip) + 2 * kCodedStrip) + kStoredLevels +
         4 * groups * kCodedGroup;
}

void check_codes(const PanelMatrix::Parts& p) {
  const int64_t strips = divide_up(p.outputs, kCodedStrip), groups = divide_up(p.inputs, kCodedGroup);
  const int64_t bits = p.values.dim() == 3 ? p.values.size(2) / kPlaneBytes : 0;
  require(bits >= 2 && bits <= 6 && p.group == kCodedGroup, "its codes are not of 2 to 6 bits, in groups of 64");
  require(!p.masks.defined() && !p.offsets.defined() && !p.negative_zeros.defined(), "it has both codes and masks");
  require_part("values", p.values, at::kByte, {strips, groups, bits * kPlaneBytes});
  require_part("scales", p.scales, at::kBFloat16, {strips, kCodedStrip});
  require_part("steps", p.steps, at::kChar, {strips, groups, kCodedStrip});
  require_part("levels", p.levels, at::kChar, {kStoredLevels});
  require_part("input_scales", p.input_scales, at::kFloat, {groups * kCodedGroup});
  require(((p.levels >= -kernels::kLevelBias) & (p.levels < kernels::kLevelBias)).all().item<bool>(),
          "its levels are not all from -32 to 31");
  require(all_finite(p.input_scales), "its input_scales hold NaN or infinity");
}

at::Tensor unpack_codes(const PanelMatrix::Parts& p, int64_t begin, int64_t end) {
  const Strips strips(p);
  const int64_t groups = p.values.size(1), first = begin / kCodedStrip;
  const at::Tensor rows = at::empty({end - begin, groups * kCodedGroup}, at::kFloat);
  parallel_tasks(divide_up(end, kCodedStrip) - first, [&](int64_t task) {
    const kernels::CodedStrip strip = strips[first + task];
    std::vector<uint8_t> lines(groups * kCodedGroup * kCodedStrip);
    kernels::expand_strip(strip, lines.data());
    const int64_t origin = (first + task) * kCodedStrip;
    for (int64_t row = std::max(begin, origin); row < std::min(end, origin + kCodedStrip); ++row) {
      float* out = rows.data_ptr<float>() + (row - begin) * rows.size(1);
      const float scale = p.scales.const_data_ptr<at::BFloat16>()[row];
      for (int64_t k = 0; k < rows.size(1); ++k) {
        const int level = lines[(k / 4 * kCodedStrip + row - origin) * 4 + k % 4] - kernels::kLevelBias;
        const int steps = level * strip.steps[k / kCodedGroup * kCodedStrip + row - origin];
        out[k] = scale * static_cast<float>(steps);
      }
    }
  });
  return hadamard(rows).mul_(p.input_scales).slice(1, 0, p.inputs).contiguous();
}

void multiply_codes(const PanelMatrix::Parts& p, const at::Tensor& x, const at::Tensor& bias, const at::Tensor& out) {
  constexpr int64_t kFewestExpanded = 4, kMostRows = 128, kBand = 4;  // So many rows stay in the L2 cache.
  const int64_t groups = p.values.size(1), count = p.values.size(0), rows = x.size(0);
  const at::Tensor padded =
      p.inputs % kCodedGroup == 0 ? x : at::constant_pad_nd(x, {0, -p.inputs & (kCodedGroup - 1)});
  thread_local std::vector<kernels::CodedInputs> room;
  room.resize(std::max<size_t>(room.size(), rows * groups));
  kernels::CodedInputs* coded = room.data();
  const float *given = padded.const_data_ptr<float>(), *input_scales = p.input_scales.const_data_ptr<float>();
  parallel_for(rows * groups, 256, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      kernels::code_inputs(given + i * kCodedGroup, input_scales + i % groups * kCodedGroup, coded[i]);
  });
  const Strips strips(p);
  const auto* all_scales = p.scales.const_data_ptr<at::BFloat16>();
  const float* biases = bias.defined() ? bias.const_data_ptr<float>() : nullptr;
  float* results = out.data_ptr<float>();
  const int64_t bands = divide_up(count, kBand), step = divide_up(divide_up(rows, divide_up(rows, kMostRows)), 8) * 8;
  parallel_runs(bands * divide_up(rows, step), [&](int64_t task) {
    const int64_t row = task / bands * step, own = std::min(step, rows - row), band = task % bands * kBand;
    thread_local std::vector<uint8_t> lines;
    std::array<float, kMostRows * kCodedStrip> sums;
    for (int64_t index = band; index < std::min(count, band + kBand); ++index) {
      kernels::CodedStrip strip = strips[index];
      if (own >= kFewestExpanded) {
        lines.resize(std::max<size_t>(lines.size(), groups * kCodedGroup * kCodedStrip));
        kernels::expand_strip(strip, lines.data());
        std::tie(strip.bits, strip.codes) = std::pair(8, lines.data());
      }
      kernels::multiply_strip(strip, coded + row * groups, own, sums.data());
      const int64_t first = index * kCodedStrip, width = std::min(kCodedStrip, p.outputs - first);
      std::array<float, kCodedStrip> scales{}, shifts{};
      std::copy_n(all_scales + first, kCodedStrip, scales.begin());
      if (biases != nullptr) std::copy_n(biases + first, width, shifts.begin());
      for (int64_t i = 0; i < own; ++i) {
        std::array<float, kCodedStrip> line;
        for (int64_t j = 0; j < kCodedStrip; ++j) line[j] = sums[i * kCodedStrip + j] * scales[j] + shifts[j];
        float* target = results + (row + i) * p.outputs + first;
        // The first has a fixed size, and so is no call.
        width == kCodedStrip ? void(std::memcpy(target, line.data(), sizeof(line)))
                             : void(std::copy_n(line.begin(), width, target));
      }
    }
  });
}

}  // namespace palmette::ops

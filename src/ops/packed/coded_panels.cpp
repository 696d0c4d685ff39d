#include "ops/packed/coded_panels.h"

#include <ATen/ATen.h>

#include <bit>
#include <span>

#include "core/require.h"
#include "ops/packed/rounding.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

using kernels::kCodedGroup;
using kernels::kCodedStrip;
using Parts = PanelMatrix::Parts;

constexpr int64_t kTile = kCodedGroup * kCodedStrip;  // Codes.
constexpr int64_t kLine = 4 * kCodedStrip;
constexpr int64_t kPlaneBytes = kTile / 8;  // One bit of each code of a tile.
constexpr int64_t kStoredLevels = 16;

int64_t leading_strips(const Parts& p) { return p.leading.defined() ? p.leading.size(0) : 0; }

/// The strips of a matrix, as the kernels take them.
class Strips {
 public:
  explicit Strips(const Parts& p)
      : first_{code_bits(p), p.steps.size(1), p.values.const_data_ptr<uint8_t>(), p.steps.const_data_ptr<int8_t>(),
               nullptr},
        leading_(p.leading.defined() ? p.leading.const_data_ptr<uint8_t>() : nullptr),
        leading_strips_(leading_strips(p)),
        masks_(p.masks.defined() ? static_cast<const uint64_t*>(p.masks.const_data_ptr()) : nullptr),
        offsets_(p.masks.defined() ? p.offsets.const_data_ptr<int64_t>() : nullptr) {
    std::ranges::transform(std::span(p.levels.const_data_ptr<int8_t>(), kStoredLevels), levels_.begin(),
                           [](int8_t level) { return level + kernels::kLevelBias; });
  }

  [[nodiscard]] kernels::CodedStrip operator[](int64_t index) const {
    if (masks_ != nullptr) return expanded(index);
    const int64_t groups = first_.groups;
    kernels::CodedStrip strip = tiles(std::max<int64_t>(index - leading_strips_, 0) * groups, groups);
    if (index < leading_strips_)
      std::tie(strip.bits, strip.codes) =
          std::pair(kLeadingBits, leading_ + index * groups * kLeadingBits * kPlaneBytes);
    strip.steps = first_.steps + index * groups * kCodedStrip;
    return strip;
  }

  /// A strip as one of 8 bits. It is valid until this thread expands another.
  [[nodiscard]] kernels::CodedStrip expanded(int64_t index) const {
    thread_local std::vector<uint8_t> lines, kept;
    const int64_t size = first_.groups * kTile;
    lines.resize(std::max<size_t>(lines.size(), size));
    if (masks_ == nullptr) {
      kernels::expand_strip((*this)[index], lines.data());
    } else {
      const int64_t begin = offsets_[index] / kTile, end = divide_up(offsets_[index + 1], kTile);
      kept.resize(std::max<size_t>(kept.size(), size + 2 * kTile + kLine));
      kernels::expand_strip(tiles(begin, end - begin), kept.data());
      kernels::spread_levels(&kept[offsets_[index] % kTile], masks_ + index * size / kLine, size / kLine, lines.data());
    }
    return {8, first_.groups, lines.data(), first_.steps + index * first_.groups * kCodedStrip, levels_.data()};
  }

 private:
  [[nodiscard]] kernels::CodedStrip tiles(int64_t first, int64_t count) const {
    return {first_.bits, count, first_.codes + first * first_.bits * kPlaneBytes, nullptr, levels_.data()};
  }

  kernels::CodedStrip first_;
  const uint8_t* leading_;
  int64_t leading_strips_;
  const uint64_t* masks_;
  const int64_t* offsets_;
  std::array<uint8_t, kStoredLevels> levels_{};
};

at::Tensor by_strip(const at::Tensor& rows) {
  return at::constant_pad_nd(rows, {0, 0, 0, -rows.size(0) & (kCodedStrip - 1)}).unflatten(0, {-1, kCodedStrip});
}

/// A matrix's entries in the order of the strips' lines, as [strips, lines, 64].
at::Tensor by_line(const at::Tensor& rows) { return by_strip(rows).unflatten(2, {-1, 4}).transpose(1, 2).flatten(2); }

/// The bytes of codes that fill whole tiles, with a row for each tile.
at::Tensor packed_tiles(const at::Tensor& codes, int bits) {
  const int low = bits < 4 ? 2 : 4;
  const at::Tensor tiles = codes.reshape({-1, kTile}), planes = packed_bits(tiles, 0, low, kLine);
  return bits > low ? at::cat({planes, packed_bits(tiles, low, bits - low, kLine)}, 1) : planes;
}

/// Sets the values and the levels.
void set_codes(Parts& p, const at::Tensor& codes, const at::Tensor& levels) {
  const int bits = std::countr_zero(static_cast<uint64_t>(levels.numel()));
  p.values = packed_tiles(codes, bits);
  if (!p.masks.defined()) p.values = p.values.unflatten(0, {-1, p.steps.size(1)});
  p.levels = at::zeros({kStoredLevels}, at::kChar);
  if (bits <= 4) p.levels.slice(0, 0, levels.numel()).copy_(levels);
}

void set_masked_codes(Parts& p, const CodedWeights& w) {
  const auto zero = w.levels.abs().argmin().item<int64_t>();
  const at::Tensor kept = by_line(w.codes != zero);
  p.masks = packed_bits(kept.flatten(0, 1).to(at::kByte), 0, 1, 1).unflatten(0, {kept.size(0), -1});
  p.offsets = at::constant_pad_nd(kept.sum({1, 2}).cumsum(0), {1, 0});
  at::Tensor codes = by_line(w.codes).masked_select(kept), levels = w.levels;
  TORCH_CHECK(codes.numel() <= w.room, "a matrix keeps more weights than its masks were planned for");
  if (levels.numel() % 2 == 1) {
    codes -= (codes > zero).to(at::kByte);
    levels = levels.masked_select(levels != 0);
  }
  set_codes(p, at::constant_pad_nd(codes, {0, divide_up(w.room, kTile) * kTile - codes.numel()}), levels);
}

void check_code_masks(const Parts& p) {
  const int64_t strips = p.steps.size(0), lines = p.steps.size(1) * kTile / kLine;
  require_part("masks", p.masks, at::kByte, {strips, lines, sizeof(uint64_t)});
  require_part("offsets", p.offsets, at::kLong, {strips + 1});
  const auto* masks = static_cast<const uint64_t*>(p.masks.const_data_ptr());
  int64_t count = 0;
  for (int64_t index = 0; index <= strips; ++index) {
    const int64_t offset = p.offsets.const_data_ptr<int64_t>()[index];
    require(offset == count, "its masks put strip {} at code {}, but its offsets at {}", index, count, offset);
    for (int64_t line = 0; index < strips && line < lines; ++line) count += std::popcount(*masks++);
  }
  require_part("values", p.values, at::kByte,
               {std::max(p.values.size(0), divide_up(count, kTile)), code_bits(p) * kPlaneBytes});
}

/// The levels of spread_codes.
at::Tensor spread_levels(const Parts& p) {
  const int count = 1 << code_bits(p);
  if (count < kStoredLevels) return std::get<0>(at::constant_pad_nd(p.levels.slice(0, 0, count), {0, count}).sort());
  const bool is_narrow = count == kStoredLevels && ((p.levels >= -count) & (p.levels < count)).all().item<bool>();
  const int half = count > kStoredLevels ? count / 2 : (is_narrow ? count : kernels::kLevelBias);
  return at::arange(-half, half, at::kChar);
}

}  // namespace

PanelMatrix pack_codes(const CodedWeights& w) {
  Parts p{.outputs = w.steps.size(0),
          .inputs = w.inputs,
          .scales = by_strip(w.scales).squeeze(2).to(at::kBFloat16).contiguous(),
          .group = kCodedGroup,
          .steps = by_strip(w.steps).transpose(1, 2).contiguous()};
  if (w.input_scales.defined()) p.input_scales = w.input_scales.to(at::kFloat).contiguous();
  if (w.leading.defined())
    p.leading = packed_tiles(by_line(w.leading), kLeadingBits).unflatten(0, {-1, p.steps.size(1)});
  w.room > 0 ? set_masked_codes(p, w) : set_codes(p, by_line(w.codes), w.levels);
  return PanelMatrix(p);
}

int64_t coded_bytes(int bits, int64_t outputs, int64_t inputs, int64_t room, int64_t leading) {
  const int64_t strips = divide_up(outputs, kCodedStrip), groups = divide_up(inputs, kCodedGroup);
  const int64_t common = strips * (groups + 2) * kCodedStrip + kStoredLevels;
  const int64_t planes = strips * bits + leading / kCodedStrip * (kLeadingBits - bits);
  if (room == 0) return common + planes * groups * kPlaneBytes + 4 * groups * kCodedGroup;
  return common + (strips * groups + divide_up(room, kTile) * bits) * kPlaneBytes + 8 * (strips + 1);
}

int code_bits(const Parts& p) { return static_cast<int>(p.values.size(-1) / kPlaneBytes); }

void check_codes(const Parts& p) {
  const int64_t strips = divide_up(p.outputs, kCodedStrip), groups = divide_up(p.inputs, kCodedGroup);
  require(p.values.dim() > 1 && p.values.size(-1) >= 2 * kPlaneBytes && p.values.size(-1) <= 6 * kPlaneBytes &&
              p.group == kCodedGroup,
          "its codes are not of 2 to 6 bits, in groups of 64");
  require(!p.negative_zeros.defined(), "it has both codes and negative_zeros");
  require_part("scales", p.scales, at::kBFloat16, {strips, kCodedStrip});
  require_part("steps", p.steps, at::kChar, {strips, groups, kCodedStrip});
  require_part("levels", p.levels, at::kChar, {kStoredLevels});
  require(((p.levels >= -kernels::kLevelBias) & (p.levels < kernels::kLevelBias)).all().item<bool>(),
          "its levels are not all from -32 to 31");
  if (p.leading.defined()) {
    require(p.leading.dim() == 3 && leading_strips(p) < strips &&
                leading_strips(p) * kCodedStrip % kernels::kPanelWidth == 0 && !p.masks.defined(),
            "its leading codes are not for some of its panels, without masks");
    require_part("leading", p.leading, at::kByte, {leading_strips(p), groups, kLeadingBits * kPlaneBytes});
  }
  if (p.masks.defined() || p.offsets.defined()) {
    check_code_masks(p);
  } else {
    require_part("values", p.values, at::kByte, {strips - leading_strips(p), groups, code_bits(p) * kPlaneBytes});
  }
  require(all_finite(p.scales), "its scales hold NaN or infinity");
  if (!p.input_scales.defined()) return;
  require_part("input_scales", p.input_scales, at::kFloat, {groups * kCodedGroup});
  require(all_finite(p.input_scales), "its input_scales hold NaN or infinity");
}

at::Tensor unpack_codes(const Parts& p, int64_t begin, int64_t end) {
  const Strips strips(p);
  const int64_t first = begin / kCodedStrip;
  const at::Tensor rows = at::empty({end - begin, p.steps.size(1) * kCodedGroup}, at::kFloat);
  parallel_tasks(divide_up(end, kCodedStrip) - first, [&](int64_t task) {
    const kernels::CodedStrip strip = strips.expanded(first + task);
    const int64_t origin = (first + task) * kCodedStrip;
    for (int64_t row = std::max(begin, origin); row < std::min(end, origin + kCodedStrip); ++row) {
      float* out = rows.data_ptr<float>() + (row - begin) * rows.size(1);
      const float scale = p.scales.const_data_ptr<at::BFloat16>()[row];
      for (int64_t k = 0; k < rows.size(1); ++k) {
        const int level = strip.codes[(k / 4 * kCodedStrip + row - origin) * 4 + k % 4] - kernels::kLevelBias;
        const int steps = level * strip.steps[k / kCodedGroup * kCodedStrip + row - origin];
        out[k] = scale * static_cast<float>(steps);
      }
    }
  });
  return (p.input_scales.defined() ? hadamard(rows).mul_(p.input_scales) : rows).slice(1, 0, p.inputs).contiguous();
}

PanelMatrix spread_codes(const Parts& p) {
  const at::Tensor levels = spread_levels(p), codes = at::empty({p.steps.size(0), p.steps.size(1) * kTile}, at::kByte);
  std::array<uint8_t, size_t{2} * kernels::kLevelBias> code_of{};
  for (int64_t i = 0; i < levels.numel(); ++i) code_of.at(levels.const_data_ptr<int8_t>()[i] + kernels::kLevelBias) = i;
  const Strips strips(p);
  parallel_tasks(codes.size(0), [&](int64_t index) {
    std::ranges::transform(std::span(strips.expanded(index).codes, codes.size(1)),
                           codes.data_ptr<uint8_t>() + index * codes.size(1),
                           [&](uint8_t level) { return code_of[level]; });
  });
  Parts spread = p;
  spread.masks = spread.offsets = at::Tensor();
  set_codes(spread, codes, levels);
  return PanelMatrix(spread);
}

int64_t spread_code_bytes(const Parts& p) {
  return coded_bytes(std::countr_zero(static_cast<uint64_t>(spread_levels(p).numel())), p.outputs, p.inputs);
}

void code_rows(const Parts& p, const float* x, int64_t rows, std::vector<kernels::CodedInputs>& coded) {
  const int64_t groups = p.steps.size(1);
  coded.resize(std::max<size_t>(coded.size(), rows * groups));
  const float* scales = p.input_scales.defined() ? p.input_scales.const_data_ptr<float>() : nullptr;
  parallel_for(rows, divide_up(256, groups), [&](int64_t begin, int64_t end) {
    std::array<float, kCodedGroup> padded{};
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t first = 0; first < p.inputs; first += kCodedGroup) {
        const float* group = x + row * p.inputs + first;
        const bool is_short = first + kCodedGroup > p.inputs;
        if (is_short) std::copy_n(group, p.inputs - first, padded.begin());
        kernels::code_inputs(is_short ? padded.data() : group, scales != nullptr ? scales + first : nullptr,
                             coded[row * groups + first / kCodedGroup]);
      }
    }
  });
}

void multiply_codes(const Parts& p, int64_t panel, const kernels::CodedInputs* x, int64_t rows, const float* bias,
                    float* out) {
  constexpr int64_t kFewestExpanded = 4, kRows = 8;
  const Strips strips(p);
  const auto* all_scales = p.scales.const_data_ptr<at::BFloat16>();
  const int64_t end = std::min(p.outputs, (panel + 1) * kernels::kPanelWidth);
  for (int64_t first = panel * kernels::kPanelWidth; first < end; first += kCodedStrip) {
    const int64_t index = first / kCodedStrip, width = std::min(kCodedStrip, end - first);
    const kernels::CodedStrip strip = rows >= kFewestExpanded ? strips.expanded(index) : strips[index];
    std::array<float, kCodedStrip> scales{}, shifts{};
    std::copy_n(all_scales + first, kCodedStrip, scales.begin());
    if (bias != nullptr) std::copy_n(bias + first, width, shifts.begin());
    for (int64_t row = 0; row < rows; row += kRows) {
      const int64_t own = std::min(kRows, rows - row);
      float* target = out + row * p.outputs + first;
      for (int64_t i = 0; i < own; ++i) __builtin_prefetch(target + i * p.outputs, 1);
      std::array<float, kRows * kCodedStrip> sums;
      kernels::multiply_strip(strip, x + row * strip.groups, own, sums.data());
      for (int64_t i = 0; i < own; ++i, target += p.outputs) {
        std::array<float, kCodedStrip> line;
        for (int64_t j = 0; j < kCodedStrip; ++j) line[j] = sums[i * kCodedStrip + j] * scales[j] + shifts[j];
        // The first has a fixed size, and so is no call.
        width == kCodedStrip ? void(std::memcpy(target, line.data(), sizeof(line)))
                             : void(std::copy_n(line.begin(), width, target));
      }
    }
  }
}

}  // namespace palmette::ops

// PanelMatrix::pack: lay the weights out by panel, convert them, and leave out the zeros.
#include <ATen/ATen.h>

#include <bit>
#include <numeric>

#include <map>
#include "core/require.h"
#include "core/text.h"
#include "ops/packed/bits.h"
#include "ops/packed/panel_matrix.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

using kernels::kPanelWidth;
using Parts = PanelMatrix::Parts;

// A sparse layer's scales stay under 1% of its dense int8 size. A dense one has no masks to pay for, so it takes more.
constexpr int64_t kSparseGroup = 256;
constexpr int64_t kDenseGroup = 32;

/// [panels, inputs, 64], with zeros beyond the last output.
at::Tensor by_panel(const at::Tensor& weight) {
  constexpr int64_t kStep = 32;
  const int64_t inputs = weight.size(1);
  const int64_t output_stride = weight.stride(0);
  const int64_t input_stride = weight.stride(1);
  at::Tensor lines = at::empty({divide_up(weight.size(0), kPanelWidth), inputs, kPanelWidth}, weight.options());
  if (weight.size(0) % kPanelWidth != 0) lines[-1].zero_();
  with_bits_of(weight, [&]<class Bits>(Bits) {
    parallel_tasks(lines.size(0), [&](int64_t panel) {
      const Bits* from = static_cast<const Bits*>(weight.const_data_ptr()) + panel * kPanelWidth * output_stride;
      Bits* to = static_cast<Bits*>(lines.data_ptr()) + panel * inputs * kPanelWidth;
      const int64_t width = std::min(kPanelWidth, weight.size(0) - panel * kPanelWidth);
      for (int64_t begin = 0; begin < inputs; begin += kStep) {
        const int64_t end = std::min(inputs, begin + kStep);
        for (int64_t j = 0; j < width; ++j) {
          for (int64_t k = begin; k < end; ++k) to[k * kPanelWidth + j] = from[j * output_stride + k * input_stride];
        }
      }
    });
  });
  return lines;
}

/// All but the sign of a float; all of an int8.
template <class Bits>
constexpr Bits kMagnitude = sizeof(Bits) == 1 ? 0xFF : std::numeric_limits<Bits>::max() >> 1;

/// Where each panel would begin without its zeros, and then the number of values.
at::Tensor offsets_without_zeros(const at::Tensor& lines) {
  const at::Tensor offsets = at::zeros({lines.size(0) + 1}, at::kLong);
  const int64_t size = lines.size(1) * kPanelWidth;
  with_bits_of(lines, [&]<class Bits>(Bits) {
    parallel_tasks(lines.size(0), [&](int64_t panel) {
      const Bits* values = static_cast<const Bits*>(lines.const_data_ptr()) + panel * size;
      offsets.data_ptr<int64_t>()[panel + 1] =
          std::count_if(values, values + size, [](Bits bits) { return (bits & kMagnitude<Bits>) != 0; });
    });
  });
  return offsets.cumsum(0);
}

bool has_negative_zero(const at::Tensor& lines) {
  std::atomic<bool> found = false;
  with_bits_of(lines, [&]<class Bits>(Bits) {
    parallel_spans(lines.numel(), [&](int64_t begin, int64_t size) {
      const Bits* values = static_cast<const Bits*>(lines.const_data_ptr()) + begin;
      if (std::count(values, values + size, static_cast<Bits>(~kMagnitude<Bits>)) > 0) found = true;
    });
  });
  return found;
}

bool saves_room(const at::Tensor& lines, const at::Tensor& offsets, at::ScalarType type, int64_t mask_bits) {
  const int64_t size = lines.numel();
  const int64_t zeros = size - offsets[-1].item<int64_t>();
  const int64_t scale_bytes = type == at::kChar ? 2 * (size / kDenseGroup - size / kSparseGroup) : 0;
  return (zeros - 2 * kPanelWidth) * static_cast<int64_t>(at::elementSize(type)) + scale_bytes >
         mask_bits * size / 8 + static_cast<int64_t>(offsets.nbytes());
}

at::Tensor steps_of(const at::Tensor& grouped, const at::Tensor& scales) {
  return (grouped / scales).round_().clamp_(-127, 127);
}

/// For [groups, inputs, outputs]: the finest scales, or of a few coarser ones those with the least error in the
/// outputs.
at::Tensor scales_of(const at::Tensor& grouped, const at::Tensor& input_sizes) {
  constexpr int kTrials = 8;
  const at::Tensor finest = (grouped.abs().amax(1, true) / 127).clamp_min_(0x1p-100);
  const auto trial = [&](int i) { return (finest * (1 + i / 128.0)).to(at::kBFloat16).to(at::kFloat); };
  at::Tensor best = trial(0);
  at::Tensor least = at::full_like(best, INFINITY);
  for (int i = 0; input_sizes.defined() && i < kTrials; ++i) {
    const at::Tensor scales = trial(i);
    const at::Tensor error =
        steps_of(grouped, scales).mul_(scales).sub_(grouped).mul_(input_sizes).square_().sum(1, true);
    best = at::where(error < least, scales, best);
    least = at::fmin(error, least);
  }
  return best;
}

/// Rounds to the nearest multiple of a scale, so that zeros stay zeros.
void quantise(Parts& parts, int64_t group, const at::Tensor& input_sizes) {
  const at::Tensor lines = parts.values;
  const int64_t groups = divide_up(parts.inputs, group);
  parts.group = group;
  parts.values = at::empty(lines.sizes(), at::kChar);
  parts.scales = at::empty({lines.size(0), groups, kPanelWidth}, at::kBFloat16);
  const auto in_groups = [&](const at::Tensor& x) {
    return at::constant_pad_nd(x.to(at::kFloat), {0, 0, 0, groups * group - parts.inputs}).view({groups, group, -1});
  };
  const at::Tensor sizes = input_sizes.defined() ? in_groups(input_sizes.unsqueeze(1)) : at::Tensor();
  parallel_tasks(lines.size(0), [&](int64_t panel) {
    const at::Tensor grouped = in_groups(lines[panel]);
    const at::Tensor scales = scales_of(grouped, sizes);
    parts.scales[panel].copy_(scales.squeeze(1));
    parts.values[panel].copy_(steps_of(grouped, scales).flatten(0, 1).narrow(0, 0, parts.inputs));
  });
}

template <class Bits>
void compress_panel(const Bits* lines, int64_t inputs, Bits* values, uint64_t* masks, uint64_t* negative_zeros) {
  for (int64_t k = 0; k < inputs; ++k, lines += kPanelWidth) {
    uint64_t mask = 0;
    uint64_t set = 0;
    for (int64_t j = 0; j < kPanelWidth; ++j) {
      mask |= uint64_t{(lines[j] & kMagnitude<Bits>) != 0} << j;
      set |= uint64_t{lines[j] != 0} << j;
    }
    masks[k] = mask;
    negative_zeros[k] = set & ~mask;
    for (; mask != 0; mask &= mask - 1) *values++ = lines[std::countr_zero(mask)];
  }
}

void compress(Parts& parts, const at::Tensor& offsets, bool keep_signs) {
  const at::Tensor lines = parts.values;
  const int64_t inputs = parts.inputs;
  const auto count = offsets[-1].item<int64_t>();
  parts.offsets = offsets;
  parts.values = at::empty({(divide_up(count, kPanelWidth) + 1) * kPanelWidth}, lines.options());
  parts.values.slice(0, count).zero_();
  parts.masks = at::empty({lines.size(0), inputs, sizeof(uint64_t)}, at::kByte);
  const at::Tensor signs = at::empty_like(parts.masks);
  with_bits_of(lines, [&]<class Bits>(Bits) {
    parallel_tasks(lines.size(0), [&](int64_t panel) {
      compress_panel(static_cast<const Bits*>(lines.const_data_ptr()) + panel * inputs * kPanelWidth, inputs,
                     static_cast<Bits*>(parts.values.data_ptr()) + offsets.const_data_ptr<int64_t>()[panel],
                     static_cast<uint64_t*>(parts.masks.data_ptr()) + panel * inputs,
                     static_cast<uint64_t*>(signs.data_ptr()) + panel * inputs);
    });
  });
  if (keep_signs) parts.negative_zeros = signs;
}

}  // namespace

PanelMatrix PanelMatrix::pack(const at::Tensor& weight, at::ScalarType type, const at::Tensor& input_sizes) {
  TORCH_CHECK(weight.is_cpu() && weight.dim() == 2 && weight.numel() > 0 && weight.is_floating_point() &&
                  weight.element_size() <= 4,
              "pack: bad weight");
  Parts parts{.outputs = weight.size(0), .inputs = weight.size(1), .values = by_panel(weight)};
  const bool converting = type != weight.scalar_type();
  if (converting && type != at::kChar) {
    parts.values = parts.values.to(type);
    require(all_finite(parts.values), "its largest weight, {:g}, does not fit in {}", weight.abs().max().item<double>(),
            c10::getDtypeNames(type).first);
  }
  at::Tensor offsets = offsets_without_zeros(parts.values);
  const bool keep_signs = !converting && saves_room(parts.values, offsets, type, 1) && has_negative_zero(parts.values);
  const bool sparse = saves_room(parts.values, offsets, type, keep_signs ? 2 : 1);
  if (type == at::kChar) {
    quantise(parts, sparse ? kSparseGroup : kDenseGroup, input_sizes);
    if (sparse) offsets = offsets_without_zeros(parts.values);
  }
  if (sparse) compress(parts, offsets, keep_signs);
  return PanelMatrix(std::move(parts));
}

PanelMatrix pack_int8(const at::Tensor& values, const at::Tensor& scales, int64_t group) {
  return PanelMatrix({.outputs = values.size(0),
                      .inputs = values.size(1),
                      .values = by_panel(values),
                      .scales = by_panel(scales.to(at::kBFloat16)),
                      .group = group});
}

std::optional<at::ScalarType> weight_type(const std::string& name) {
  static const std::map<std::string, at::ScalarType> kTypes = {
      {"float32", at::kFloat}, {"float16", at::kHalf}, {"bfloat16", at::kBFloat16}, {"int8", at::kChar}};
  if (name.empty()) return std::nullopt;
  const auto found = kTypes.find(lower_case(name));
  require(found != kTypes.end(), "unknown --weights '{}'.{} The types are float32, float16, bfloat16 and int8.", name,
          suggestion(name, {"bfloat16", "float16", "float32", "int8"}));
  return found->second;
}

}  // namespace palmette::ops

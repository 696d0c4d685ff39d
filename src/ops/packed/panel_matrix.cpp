#include "ops/packed/panel_matrix.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <bit>
#include <span>

#include "core/require.h"
#include "ops/packed/bits.h"
#include "ops/packed/coded_panels.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

using kernels::kPanelWidth;
using kernels::ValueType;

ValueType value_type(const at::Tensor& values) {
  const at::ScalarType type = values.scalar_type();
  if (type == at::kHalf) return ValueType::kFloat16;
  if (type == at::kBFloat16) return ValueType::kBFloat16;
  if (type == at::kChar) return ValueType::kInt8;
  require(type == at::kFloat, "its values are not float32, float16, bfloat16 or int8");
  return ValueType::kFloat32;
}

const uint64_t* words_of(const at::Tensor& masks) {
  return masks.defined() ? static_cast<const uint64_t*>(masks.const_data_ptr()) : nullptr;
}

/// Writes the outputs [first, last) of a panel as rows.
template <class Bits>
void unpack_panel(const kernels::Panel& panel, const uint64_t* negative_zeros, int64_t inputs, int64_t first,
                  int64_t last, Bits* rows) {
  constexpr int64_t kStep = 64;  // Inputs whose values stay in the L1 cache while each row takes its own.
  constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);
  const auto* values = static_cast<const Bits*>(panel.values);
  std::array<Bits, kStep * kPanelWidth> spread;
  for (int64_t begin = 0; begin < inputs; begin += kStep) {
    const int64_t count = std::min(kStep, inputs - begin);
    const Bits* lines = panel.masks != nullptr ? spread.data() : values + begin * kPanelWidth;
    for (int64_t k = 0; panel.masks != nullptr && k < count; ++k) {
      Bits* line = &spread[k * kPanelWidth];
      std::fill_n(line, kPanelWidth, 0);
      for (uint64_t mask = panel.masks[begin + k]; mask != 0; mask &= mask - 1)
        line[std::countr_zero(mask)] = *values++;
      if (negative_zeros == nullptr) continue;
      for (uint64_t mask = negative_zeros[begin + k]; mask != 0; mask &= mask - 1) line[std::countr_zero(mask)] = kSign;
    }
    for (int64_t j = first; j < last; ++j) {
      for (int64_t k = 0; k < count; ++k) rows[(j - first) * inputs + begin + k] = lines[k * kPanelWidth + j];
    }
  }
}

template <class Bits>
bool lacks_full_exponent(const at::Tensor& values, Bits exponent) {
  const auto* data = static_cast<const Bits*>(values.const_data_ptr());
  std::atomic<bool> lacks = true;
  parallel_spans(values.numel(), [&](int64_t begin, int64_t size) {
    Bits found = 0;
    for (const Bits bits : std::span(data + begin, size)) found |= (bits & exponent) == exponent ? 1 : 0;
    if (found != 0) lacks = false;
  });
  return lacks;
}

}  // namespace

void require_part(const char* name, const at::Tensor& part, at::ScalarType type, at::IntArrayRef shape) {
  require(part.defined(), "it has no {}", name);
  require(part.scalar_type() == type && part.sizes() == shape && part.is_contiguous(),
          "its {} should be {} {}, not {} {}", name, c10::getDtypeNames(type).first, shape,
          c10::getDtypeNames(part.scalar_type()).first, part.sizes());
}

bool all_finite(const at::Tensor& values) {
  if (values.scalar_type() == at::kFloat) return lacks_full_exponent<uint32_t>(values, 0x7F800000);
  if (values.scalar_type() == at::kChar) return true;
  return lacks_full_exponent<uint16_t>(values, values.scalar_type() == at::kHalf ? 0x7C00 : 0x7F80);
}

PanelMatrix::PanelMatrix(Parts parts) : parts_(std::move(parts)) {
  const Parts& p = parts_;
  require(std::min(p.outputs, p.inputs) >= 1 && std::max(p.outputs, p.inputs) <= INT32_MAX,
          "a matrix cannot have {} outputs and {} inputs", p.outputs, p.inputs);
  require(p.values.defined(), "it has no values");
  if (is_coded()) {
    check_codes(p);
    return;
  }
  require(!p.steps.defined() && !p.levels.defined() && !p.input_scales.defined() && !p.leading.defined(),
          "its values should be codes");
  if (value_type(p.values) == ValueType::kInt8) {
    require(p.group >= 1 && p.group <= INT32_MAX, "{} inputs cannot share a scale", p.group);
    require_part("scales", p.scales, at::kBFloat16, {panels(), divide_up(p.inputs, p.group), kPanelWidth});
  } else {
    require(!p.scales.defined() && p.group == 0, "it has scales, but its values are not int8");
  }
  if (p.masks.defined()) {
    check_masks();
  } else {
    require(!p.offsets.defined() && !p.negative_zeros.defined(), "it has no masks");
    require_part("values", p.values, p.values.scalar_type(), {panels(), p.inputs, kPanelWidth});
  }
}

void PanelMatrix::check_masks() const {
  const Parts& p = parts_;
  require_part("masks", p.masks, at::kByte, {panels(), p.inputs, sizeof(uint64_t)});
  require_part("offsets", p.offsets, at::kLong, {panels() + 1});
  if (p.negative_zeros.defined()) require_part("negative_zeros", p.negative_zeros, at::kByte, p.masks.sizes());
  const int64_t* offsets = p.offsets.const_data_ptr<int64_t>();
  const uint64_t* masks = words_of(p.masks);
  const uint64_t* signs = words_of(p.negative_zeros);
  int64_t count = 0;
  for (int64_t index = 0; index <= panels(); ++index) {
    require(offsets[index] == count, "its masks put panel {} at value {}, but its offsets at {}", index, count,
            offsets[index]);
    uint64_t used = 0;
    for (int64_t k = 0; index < panels() && k < p.inputs; ++k, ++masks) {
      count += std::popcount(*masks);
      used |= *masks;
    }
    const int64_t width = p.outputs - index * kPanelWidth;
    require(used == 0 || width >= kPanelWidth || used >> width == 0, "its masks mark more than its {} outputs",
            p.outputs);
  }
  for (int64_t i = 0; signs != nullptr && i < panels() * p.inputs; ++i) {
    require((signs[i] & words_of(p.masks)[i]) == 0 && p.group == 0, "its negative_zeros and masks disagree");
  }
  require_part("values", p.values, p.values.scalar_type(), {(divide_up(count, kPanelWidth) + 1) * kPanelWidth});
}

int64_t PanelMatrix::panels() const { return divide_up(parts_.outputs, kPanelWidth); }

kernels::Panel PanelMatrix::panel(int64_t index) const {
  const Parts& p = parts_;
  const bool sparse = p.masks.defined();
  const int64_t first = sparse ? p.offsets.const_data_ptr<int64_t>()[index] : index * p.inputs * kPanelWidth;
  return {.type = value_type(p.values),
          .values = static_cast<const char*>(p.values.const_data_ptr()) + first * p.values.element_size(),
          .masks = sparse ? words_of(p.masks) + index * p.inputs : nullptr,
          .scales = p.scales.defined() ? static_cast<const uint16_t*>(p.scales.const_data_ptr()) +
                                             index * p.scales.size(1) * kPanelWidth
                                       : nullptr,
          .group = p.group};
}

PanelMatrix::Size PanelMatrix::size() const {
  const Parts& p = parts_;
  Size size{.stored =
                p.masks.defined() ? p.offsets.const_data_ptr<int64_t>()[p.offsets.numel() - 1] : p.outputs * p.inputs};
  for (const at::Tensor& part :
       {p.values, p.masks, p.offsets, p.negative_zeros, p.scales, p.steps, p.levels, p.input_scales, p.leading}) {
    size.bytes += part.defined() ? static_cast<int64_t>(part.nbytes()) : 0;
  }
  return size;
}

double PanelMatrix::density() const {
  return static_cast<double>(size().stored - spread_zeros_) / static_cast<double>(parts_.outputs * parts_.inputs);
}

bool PanelMatrix::decodes_faster_spread() const {
  return parts_.masks.defined() && parts_.group > 0 && !kernels::spreads_bytes_natively();
}

int64_t PanelMatrix::decoding_bytes() const {
  if (!decodes_faster_spread()) return size().bytes;
  if (is_coded()) return spread_code_bytes(parts_);
  return panels() * parts_.inputs * kPanelWidth + static_cast<int64_t>(parts_.scales.nbytes());
}

PanelMatrix PanelMatrix::for_decoding() const {
  if (!decodes_faster_spread()) return *this;
  const Parts& p = parts_;
  if (is_coded()) return spread_codes(p);
  const at::Tensor values = at::zeros({panels(), p.inputs, kPanelWidth}, at::kChar);
  parallel_tasks(panels(), [&](int64_t index) {
    const kernels::Panel source = panel(index);
    const auto* next = static_cast<const int8_t*>(source.values);
    int8_t* line = values.data_ptr<int8_t>() + index * p.inputs * kPanelWidth;
    for (int64_t k = 0; k < p.inputs; ++k, line += kPanelWidth) {
      for (uint64_t mask = source.masks[k]; mask != 0; mask &= mask - 1) line[std::countr_zero(mask)] = *next++;
    }
  });
  PanelMatrix spread(
      {.outputs = p.outputs, .inputs = p.inputs, .values = values, .scales = p.scales, .group = p.group});
  spread.spread_zeros_ = spread.size().stored - size().stored;
  return spread;
}

at::Tensor PanelMatrix::stored_rows(int64_t begin, int64_t end) const {
  const Parts& p = parts_;
  at::Tensor rows = at::empty({end - begin, p.inputs}, p.values.options());
  const uint64_t* signs = words_of(p.negative_zeros);
  const int64_t first_panel = begin / kPanelWidth;
  const int64_t end_panel = divide_up(end, kPanelWidth);
  with_bits_of(rows, [&]<class Bits>(Bits) {
    parallel_tasks(end_panel - first_panel, [&](int64_t task) {
      const int64_t index = first_panel + task;
      const int64_t origin = index * kPanelWidth;
      const int64_t first = std::max(begin, origin);
      unpack_panel(panel(index), signs != nullptr ? signs + index * p.inputs : nullptr, p.inputs, first - origin,
                   std::min(end - origin, kPanelWidth),
                   static_cast<Bits*>(rows.data_ptr()) + (first - begin) * p.inputs);
    });
  });
  return rows;
}

at::Tensor PanelMatrix::row_scales(int64_t begin, int64_t end) const {
  return parts_.scales.slice(0, begin / kPanelWidth, divide_up(end, kPanelWidth))
      .transpose(1, 2)
      .flatten(0, 1)
      .narrow(0, begin % kPanelWidth, end - begin);
}

at::Tensor PanelMatrix::unpack(int64_t begin, int64_t end) const {
  const Parts& p = parts_;
  end = std::min(end, p.outputs);
  TORCH_CHECK(begin >= 0 && begin < end, "a matrix of ", p.outputs, " outputs has none from ", begin);
  if (is_coded()) return unpack_codes(p, begin, end);
  if (!p.scales.defined()) return stored_rows(begin, end);
  return row_scales(begin, end)
      .to(at::kFloat)
      .index_select(1, at::arange(p.inputs).floor_divide_(p.group))
      .mul_(stored_rows(begin, end));
}

}  // namespace palmette::ops

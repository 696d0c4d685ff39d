#include "backend/cpu/panels.h"

#include <algorithm>
#include <array>
#include <utility>

#define PALMETTE_WITH_VBMI2
#include "backend/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/panels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "backend/cpu/panel_reader-inl.h"

HWY_BEFORE_NAMESPACE();
namespace palmette::kernels::HWY_NAMESPACE {
namespace {

constexpr int kFusedRows = kLanes == 16 ? 6 : kLanes == 8 ? 2 : 1;

/// What the reader's values of `input` are multiplied by, for the outputs from `first`.
template <class Reader>
HWY_INLINE hn::Vec<Tag> scales_of(const Panel& panel, int64_t input, int64_t first) {
  const Tag d;
  if constexpr (Reader::kScaled) {
    const auto* scales = reinterpret_cast<const hwy::bfloat16_t*>(panel.scales) + input / panel.group * kPanelWidth;
    return hn::Mul(hn::PromoteTo(d, hn::LoadU(hn::Rebind<hwy::bfloat16_t, Tag>(), scales + first)),
                   hn::Set(d, Reader::kUnit));
  } else {
    return hn::Set(d, 1);
  }
}

template <class Reader, int kRows>
HWY_NOINLINE void multiply_rows(const Panel& panel, const float* x, int64_t inputs, float* out, Upcoming upcoming) {
  const Tag d;
  const int64_t group = Reader::kScaled ? panel.group : 512;  // Partial sums also round less.
  Reader reader(panel);
  for (int64_t first = 0; first < inputs; first += group) {
    std::array<Line, kRows> sums;
    HWY_UNROLL(6)
    for (Line& line : sums) line.fill(hn::Zero(d));
    const int64_t end = std::min(inputs, first + group);
    HWY_UNROLL(1)
    for (int64_t k = first; k < end; ++k) {
      const Line weights = reader.next();
      if constexpr (kRows > 2) __builtin_prefetch(static_cast<const char*>(upcoming.bytes) + k * upcoming.step, 0, 2);
      HWY_UNROLL(6)
      for (int i = 0; i < kRows; ++i) {
        const auto input = hn::Set(d, x[i * inputs + k]);
        HWY_UNROLL(16)
        for (int64_t j = 0; j < kLineVectors; ++j) sums[i][j] = hn::MulAdd(input, weights[j], sums[i][j]);
      }
    }
    HWY_UNROLL(6)
    for (int i = 0; i < kRows; ++i) {
      HWY_ALIGN std::array<float, kPanelWidth> ordered;
      Reader::store(sums[i], ordered.data());
      float* row = out + i * kPanelWidth;
      for (int64_t j = 0; j < kPanelWidth; j += kLanes) {
        const auto scales = scales_of<Reader>(panel, first, j);
        hn::StoreU(hn::MulAdd(hn::Load(d, &ordered[j]), scales, hn::LoadU(d, row + j)), d, row + j);
      }
    }
  }
}

template <class Reader>
void expand_lines(Panel& panel, int64_t count, int64_t strip, float* out) {
  const Tag d;
  std::array<float*, kLineVectors> targets;
  for (int64_t j = 0; j < kLineVectors; ++j) targets[j] = out + j * kLanes / strip * strip * count + j * kLanes % strip;
  Reader reader(panel);
  for (int64_t k = 0; k < count;) {
    Line scales;
    for (int64_t j = 0; j < kLineVectors; ++j) scales[j] = scales_of<Reader>(panel, panel.input + k, j * kLanes);
    const int64_t end = Reader::kScaled ? std::min(count, k + panel.group - (panel.input + k) % panel.group) : count;
    for (; k < end; ++k) {
      HWY_ALIGN std::array<float, kPanelWidth> ordered;
      Reader::store(reader.next(), ordered.data());
      HWY_UNROLL(16)
      for (int64_t j = 0; j < kLineVectors; ++j) {
        const auto weights = hn::Load(d, &ordered[j * kLanes]);
        hn::Store(Reader::kScaled ? hn::Mul(weights, scales[j]) : weights, d, targets[j] + k * strip);
      }
    }
  }
  panel.values = reader.position();
  panel.input += count;
}

/// The loops for one way of storing.
struct Loops {
  std::array<void (*)(const Panel&, const float*, int64_t, float*, Upcoming), kFusedRows> multiply;
  void (*expand)(Panel&, int64_t, int64_t, float*);
};

template <class Reader, int... kIndex>
constexpr Loops loops_for(std::integer_sequence<int, kIndex...> /*rows less one*/) {
  return {{&multiply_rows<Reader, kIndex + 1>...}, &expand_lines<Reader>};
}

const Loops& loops_of(const Panel& panel) {
  constexpr std::make_integer_sequence<int, kFusedRows> kRows;
  static constexpr std::array kLoops = {
      loops_for<PanelReader<float, false>>(kRows),           loops_for<PanelReader<float, true>>(kRows),
      loops_for<PanelReader<hwy::float16_t, false>>(kRows),  loops_for<PanelReader<hwy::float16_t, true>>(kRows),
      loops_for<PanelReader<hwy::bfloat16_t, false>>(kRows), loops_for<PanelReader<hwy::bfloat16_t, true>>(kRows),
      loops_for<PanelReader<int8_t, false>>(kRows),          loops_for<PanelReader<int8_t, true>>(kRows)};
  return kLoops[2 * static_cast<int>(panel.type) + (panel.masks != nullptr ? 1 : 0)];
}

int64_t most_fused_rows_simd() { return kFusedRows; }

bool spreads_bytes_natively_simd() { return HWY_TARGET <= HWY_AVX3_DL; }

void multiply_panel_simd(const Panel& panel, const float* x, int64_t rows, int64_t inputs, float* out,
                         Upcoming upcoming) {
  loops_of(panel).multiply.at(rows - 1)(panel, x, inputs, out, upcoming);
}

void expand_panel_simd(Panel& panel, int64_t count, int64_t strip, float* out) {
  loops_of(panel).expand(panel, count, strip, out);
}

}  // namespace
}  // namespace palmette::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace palmette::kernels {

HWY_EXPORT(most_fused_rows_simd);
HWY_EXPORT(spreads_bytes_natively_simd);
HWY_EXPORT(multiply_panel_simd);
HWY_EXPORT(expand_panel_simd);

int64_t most_fused_rows() { return HWY_DYNAMIC_DISPATCH(most_fused_rows_simd)(); }

bool spreads_bytes_natively() { return HWY_DYNAMIC_DISPATCH(spreads_bytes_natively_simd)(); }

void multiply_panel(const Panel& panel, const float* x, int64_t rows, int64_t inputs, float* out, Upcoming upcoming) {
  HWY_DYNAMIC_DISPATCH(multiply_panel_simd)(panel, x, rows, inputs, out, upcoming);
}

void expand_panel(Panel& panel, int64_t count, int64_t strip, float* out) {
  HWY_DYNAMIC_DISPATCH(expand_panel_simd)(panel, count, strip, out);
}

}  // namespace palmette::kernels
#endif

#include "kernels/sparse_layer.h"

#include <algorithm>
#include <array>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/sparse_layer.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace palmette::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;
constexpr int64_t kLanes = hn::MaxLanes(Tag());
constexpr int64_t kMostVectors = 4;

template <int kVectors>
using Vectors = std::array<hn::Vec<Tag>, kVectors>;

template <int kVectors>
HWY_INLINE Vectors<kVectors> load(const float* from) {
  Vectors<kVectors> vectors;
  HWY_UNROLL(4)
  for (int j = 0; j < kVectors; ++j) vectors[j] = hn::LoadU(Tag(), from + j * kLanes);
  return vectors;
}

template <int kVectors>
HWY_INLINE void add_scaled(float scale, const Vectors<kVectors>& x, Vectors<kVectors>& sums) {
  HWY_UNROLL(4)
  for (int j = 0; j < kVectors; ++j) sums[j] = hn::MulAdd(hn::Set(Tag(), scale), x[j], sums[j]);
}

template <int kVectors>
void forward_tile(const SparseLines& w, const FeatureRows& layout, const float* x, const float* bias, float* y) {
  const Tag d;
  for (int64_t row = w.begin; row < w.end; ++row) {
    Vectors<kVectors> sums;
    sums.fill(hn::Set(d, bias != nullptr ? bias[row] : 0.0F));
    HWY_UNROLL(1)
    for (int64_t entry = w.starts[row]; entry < w.starts[row + 1]; ++entry) {
      add_scaled<kVectors>(w.values[entry], load<kVectors>(x + layout.x_offsets[w.indices[entry]]), sums);
    }
    HWY_UNROLL(4)
    for (int j = 0; j < kVectors; ++j) hn::StoreU(sums[j], d, y + row * layout.y_stride + j * kLanes);
  }
}

template <int kVectors, bool kForInput, bool kForValues>
void backward_tile(const SparseLines& w, const FeatureRows& layout, int64_t lane, const float* x,
                   const float* y_gradient, float* x_gradient, float* HWY_RESTRICT value_gradient) {
  const Tag d;
  const int64_t y_stride = layout.y_stride;
  for (int64_t column = w.begin; column < w.end; ++column) {
    const int64_t offset = layout.x_offsets[column] + lane;
    Vectors<kVectors> sums;
    sums.fill(hn::Zero(d));
    const Vectors<kVectors> input = kForValues ? load<kVectors>(x + offset) : sums;
    HWY_UNROLL(1)
    for (int64_t entry = w.starts[column]; entry < w.starts[column + 1]; ++entry) {
      const Vectors<kVectors> slope = load<kVectors>(y_gradient + w.indices[entry] * y_stride + lane);
      if constexpr (kForInput) add_scaled<kVectors>(w.values[entry], slope, sums);
      if constexpr (kForValues) {
        auto products = hn::Mul(slope[0], input[0]);
        HWY_UNROLL(4)
        for (int j = 1; j < kVectors; ++j) products = hn::MulAdd(slope[j], input[j], products);
        value_gradient[entry] += hn::ReduceSum(d, products);
      }
    }
    if constexpr (kForInput) {
      float* to = x_gradient + offset;
      HWY_UNROLL(4)
      for (int j = 0; j < kVectors; ++j)
        hn::StoreU(hn::Add(sums[j], hn::LoadU(d, to + j * kLanes)), d, to + j * kLanes);
    }
  }
}

int64_t vectors_at(const FeatureRows& layout, int64_t lane) {
  return std::min(kMostVectors, (layout.lanes - lane) / kLanes);
}

void sparse_forward_simd(const SparseLines& rows, const FeatureRows& layout, const float* x, const float* bias,
                         float* y) {
  constexpr std::array kByVectors = {&forward_tile<1>, &forward_tile<2>, &forward_tile<3>, &forward_tile<4>};
  for (int64_t lane = 0; lane < layout.lanes; lane += kMostVectors * kLanes) {
    kByVectors[vectors_at(layout, lane) - 1](rows, layout, x + lane, bias, y + lane);
  }
}

template <bool kForInput, bool kForValues>
constexpr std::array kBackwardTiles = {
    &backward_tile<1, kForInput, kForValues>, &backward_tile<2, kForInput, kForValues>,
    &backward_tile<3, kForInput, kForValues>, &backward_tile<4, kForInput, kForValues>};

void sparse_backward_simd(const SparseLines& columns, const FeatureRows& layout, const float* x,
                          const float* y_gradient, float* x_gradient, float* value_gradient) {
  if (x_gradient == nullptr && value_gradient == nullptr) return;
  const auto& for_values = x_gradient != nullptr ? kBackwardTiles<true, true> : kBackwardTiles<false, true>;
  const auto& by_vectors = value_gradient != nullptr ? for_values : kBackwardTiles<true, false>;
  for (int64_t lane = 0; lane < layout.lanes; lane += kMostVectors * kLanes) {
    by_vectors[vectors_at(layout, lane) - 1](columns, layout, lane, x, y_gradient, x_gradient, value_gradient);
  }
}

}  // namespace
}  // namespace palmette::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace palmette::kernels {

HWY_EXPORT(sparse_forward_simd);
HWY_EXPORT(sparse_backward_simd);

void sparse_forward(const SparseLines& rows, const FeatureRows& layout, const float* x, const float* bias, float* y) {
  HWY_DYNAMIC_DISPATCH(sparse_forward_simd)(rows, layout, x, bias, y);
}

void sparse_backward(const SparseLines& columns, const FeatureRows& layout, const float* x, const float* y_gradient,
                     float* x_gradient, float* value_gradient) {
  HWY_DYNAMIC_DISPATCH(sparse_backward_simd)(columns, layout, x, y_gradient, x_gradient, value_gradient);
}

}  // namespace palmette::kernels
#endif

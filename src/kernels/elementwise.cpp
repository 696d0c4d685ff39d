#include "kernels/elementwise.h"

#include <cmath>
#include <vector>

#include "kernels/select.h"
#include "kernels/vector.h"

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/elementwise.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace palmette::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;
constexpr int64_t kLanes = hn::MaxLanes(Tag());

HWY_INLINE hn::Mask<Tag> load_flags(const bool* flags, size_t count) {
  const hn::Rebind<uint8_t, Tag> bytes;
  const hn::RebindToSigned<Tag> words;
  const auto wide = hn::PromoteTo(words, hn::LoadN(bytes, reinterpret_cast<const uint8_t*>(flags), count));
  return hn::RebindMask(Tag(), hn::Gt(wide, hn::Zero(words)));
}

/// Calls body(offset, count) for each vector. Inlining makes the count a constant for all but the last.
template <class Body>
HWY_INLINE void for_each_vector(int64_t size, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, size_t{kLanes});
  if (i < size) body(i, static_cast<size_t>(size - i));
}

HWY_INLINE hn::Vec<Tag> load(const float* from, size_t count) {
  return count == kLanes ? hn::LoadU(Tag(), from) : hn::LoadN(Tag(), from, count);
}

HWY_INLINE void store(hn::Vec<Tag> value, float* to, size_t count) {
  count == kLanes ? hn::StoreU(value, Tag(), to) : hn::StoreN(value, Tag(), to, count);
}

void masked_blend_simd(const bool* mask, float kept, float dropped, const float* x, float y_scale, const float* y,
                       const float* z, float* out, int64_t size) {
  const Tag d;
  for_each_vector(size, [=](int64_t i, size_t n) HWY_ATTR {
    const auto scale = hn::IfThenElse(load_flags(mask + i, n), hn::Set(d, kept), hn::Set(d, dropped));
    const auto rest = hn::MulAdd(hn::Set(d, y_scale), load(y + i, n), z != nullptr ? load(z + i, n) : hn::Zero(d));
    store(hn::MulAdd(scale, load(x + i, n), rest), out + i, n);
  });
}

void adamw_simd(const AdamWStep& step, const float* gradient, const bool* mask, float* first, float* second,
                float* weight, int64_t size) {
  const Tag d;
  for_each_vector(size, [=](int64_t i, size_t n) HWY_ATTR {
    auto g = load(gradient + i, n);
    if (mask != nullptr) g = hn::IfThenElseZero(load_flags(mask + i, n), g);
    const auto m = hn::MulAdd(hn::Set(d, step.beta1), hn::Sub(load(first + i, n), g), g);
    const auto v =
        hn::MulAdd(hn::Set(d, step.beta2), load(second + i, n), hn::Mul(hn::Set(d, 1 - step.beta2), hn::Mul(g, g)));
    const auto scale = hn::MulAdd(hn::Sqrt(v), hn::Set(d, step.second_correction), hn::Set(d, step.epsilon));
    const auto shrunk = hn::Mul(load(weight + i, n), hn::Set(d, step.shrink));
    store(m, first + i, n);
    store(v, second + i, n);
    store(hn::NegMulAdd(hn::Set(d, step.step_size), hn::Div(m, scale), shrunk), weight + i, n);
  });
}

void compensate_row_simd(const float* HWY_RESTRICT upper, const float* scale, int64_t size, int64_t group, int64_t keep,
                         float* HWY_RESTRICT w, bool* mask) {
  thread_local std::vector<float> scores;
  scores.resize(group);
  for (int64_t j = 0; j < size; ++j) {
    if (group > 0 && j % group == 0) {
      for (int64_t i = 0; i < group; ++i) scores[i] = w[j + i] * scale[j + i];
      mark_largest(scores.data(), group, group, keep, mask + j);
    }
    if (mask[j]) continue;
    const float* u = upper + j * size;
    const auto error = hn::Set(Tag(), w[j] / u[j]);
    const int64_t first = j / kLanes * kLanes;  // U is zero before j, so whole vectors do no harm.
    for_each_vector(size - first, [=](int64_t i, size_t n) HWY_ATTR {
      store(hn::NegMulAdd(error, load(u + first + i, n), load(w + first + i, n)), w + first + i, n);
    });
  }
  for (int64_t j = 0; j < size; ++j) w[j] = mask[j] ? w[j] : 0;
}

void rms_norm_simd(const float* x, const float* weight, float epsilon, float* HWY_RESTRICT out, int64_t size) {
  float squares = 0;
  dot_rows(x, x, 0, 1, size, 1 / static_cast<float>(size), &squares);
  const float scale = 1 / std::sqrt(squares + epsilon);
  for (int64_t i = 0; i < size; ++i) out[i] = x[i] * scale * weight[i];
}

void rotate_halves_simd(const float* x, const float* cosine, const float* sine, float* HWY_RESTRICT out, int64_t size) {
  const int64_t half = size / 2;
  for (int64_t i = 0; i < half; ++i) out[i] = x[i] * cosine[i] + x[i + half] * sine[i];
  for (int64_t i = half; i < size; ++i) out[i] = x[i] * cosine[i] + x[i - half] * sine[i];
}

}  // namespace
}  // namespace palmette::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace palmette::kernels {

HWY_EXPORT(masked_blend_simd);
HWY_EXPORT(rms_norm_simd);
HWY_EXPORT(rotate_halves_simd);
HWY_EXPORT(adamw_simd);
HWY_EXPORT(compensate_row_simd);

void masked_blend(const bool* mask, float kept, float dropped, const float* x, float y_scale, const float* y,
                  const float* z, float* out, int64_t size) {
  HWY_DYNAMIC_DISPATCH(masked_blend_simd)(mask, kept, dropped, x, y_scale, y, z, out, size);
}

void rms_norm(const float* x, const float* weight, float epsilon, float* out, int64_t size) {
  HWY_DYNAMIC_DISPATCH(rms_norm_simd)(x, weight, epsilon, out, size);
}

void rotate_halves(const float* x, const float* cosine, const float* sine, float* out, int64_t size) {
  HWY_DYNAMIC_DISPATCH(rotate_halves_simd)(x, cosine, sine, out, size);
}

void adamw(const AdamWStep& step, const float* gradient, const bool* mask, float* first, float* second, float* weight,
           int64_t size) {
  HWY_DYNAMIC_DISPATCH(adamw_simd)(step, gradient, mask, first, second, weight, size);
}

void compensate_row(const float* upper, const float* scale, int64_t size, int64_t group, int64_t keep, float* w,
                    bool* mask) {
  HWY_DYNAMIC_DISPATCH(compensate_row_simd)(upper, scale, size, group, keep, w, mask);
}

}  // namespace palmette::kernels
#endif

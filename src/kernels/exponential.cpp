#include "kernels/exponential.h"

#include <cmath>
#include <numbers>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/exponential.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <hwy/contrib/algo/transform-inl.h>
#include <hwy/contrib/dot/dot-inl.h>

HWY_BEFORE_NAMESPACE();
namespace palmette::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;
constexpr int64_t kLanes = hn::MaxLanes(Tag());

// exp(-80) is still a normal number; subnormal results would slow every product that reads them.
constexpr float kExponentLimit = 80;

/// exp x = 2^n exp r with |r| <= ln(2) / 2, for |x| <= kExponentLimit. Highway's own Exp spends half its time on the
/// rest of the range.
HWY_INLINE hn::Vec<Tag> bounded_exp(hn::Vec<Tag> x) {
  const Tag d;
  const hn::RebindToSigned<Tag> integers;
  const auto rounder = hn::Set(d, 0x1.8p23F);  // Adding it leaves n in the lowest bits.
  const auto shifted = hn::MulAdd(x, hn::Set(d, std::numbers::log2e_v<float>), rounder);
  const auto n = hn::Sub(shifted, rounder);
  constexpr float kShortLn2 = 0x1.63p-1F;  // Its product with n is exact.
  const auto r = hn::NegMulAdd(n, hn::Set(d, static_cast<float>(std::numbers::ln2 - kShortLn2)),
                               hn::NegMulAdd(n, hn::Set(d, kShortLn2), x));
  auto series = hn::Set(d, 1.0F / 720);
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = hn::MulAdd(series, r, hn::Set(d, term));
  return hn::BitCast(d, hn::Add(hn::BitCast(integers, series), hn::ShiftLeft<23>(hn::BitCast(integers, shifted))));
}

ExpSum exponentiate_simd(float* x, int64_t size) {
  const Tag d;
  const int64_t whole = size / kLanes * kLanes;
  const auto rest = static_cast<size_t>(size - whole);
  auto largest = hn::LoadNOr(hn::Set(d, -INFINITY), d, x + whole, rest);
  for (int64_t i = 0; i < whole; i += kLanes) largest = hn::Max(largest, hn::LoadU(d, x + i));
  largest = hn::MaxOfLanes(d, largest);
  const auto shifted_exp = [&](auto v) HWY_ATTR {
    const auto shifted = hn::Sub(v, largest);
    const auto negligible = hn::Lt(shifted, hn::Set(d, -kExponentLimit / 2));
    return hn::IfThenZeroElse(negligible, bounded_exp(shifted));
  };
  auto sum = hn::IfThenElseZero(hn::FirstN(d, rest), shifted_exp(hn::LoadN(d, x + whole, rest)));
  hn::StoreN(sum, d, x + whole, rest);
  for (int64_t i = 0; i < whole; i += kLanes) {
    const auto value = shifted_exp(hn::LoadU(d, x + i));
    hn::StoreU(value, d, x + i);
    sum = hn::Add(sum, value);
  }
  return {.max = hn::GetLane(largest), .sum = hn::ReduceSum(d, sum)};
}

void softmax_backward_simd(float* x, float sum, float* gradient, int64_t size) {
  const Tag d;
  using Vector = hn::Vec<Tag>;
  const float mean = hn::Dot::Compute<0>(d, x, gradient, size) / sum;
  hn::Transform(d, x, size, [&](Tag, Vector v) HWY_ATTR { return hn::Mul(v, hn::Set(d, 1 / sum)); });
  hn::Transform1(d, gradient, size, x,
                 [&](Tag, Vector g, Vector p) HWY_ATTR { return hn::Mul(p, hn::Sub(g, hn::Set(d, mean))); });
}

HWY_INLINE hn::Vec<Tag> sigmoid_of(SigmoidGate f, hn::Vec<Tag> x) {
  const Tag d;
  const auto limit = hn::Set(d, kExponentLimit / 2);
  const auto negated = hn::Mul(x, hn::MulAdd(hn::Mul(x, x), hn::Set(d, -f.cubic), hn::Set(d, -f.linear)));
  const auto one = hn::Set(d, 1.0F);
  return hn::Div(one, hn::Add(one, bounded_exp(hn::Clamp(negated, hn::Neg(limit), limit))));
}

void gate_simd(SigmoidGate f, const float* x, float* out, int64_t size) {
  const Tag d;
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    const auto v = hn::LoadU(d, x + i);
    hn::StoreU(hn::Mul(v, sigmoid_of(f, v)), d, out + i);
  }
  const auto v = hn::LoadN(d, x + i, size - i);
  hn::StoreN(hn::Mul(v, sigmoid_of(f, v)), d, out + i, size - i);
}

void gate_backward_simd(SigmoidGate f, const float* x, const float* gradient, float* out, int64_t size) {
  const Tag d;
  // f' = s + x s (1 - s) (linear + 3 cubic x^2)
  const auto slope = [&](auto v) HWY_ATTR {
    const auto s = sigmoid_of(f, v);
    const auto inner = hn::MulAdd(hn::Mul(v, v), hn::Set(d, 3 * f.cubic), hn::Set(d, f.linear));
    return hn::MulAdd(hn::Mul(v, hn::NegMulAdd(s, s, s)), inner, s);
  };
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    hn::StoreU(hn::Mul(hn::LoadU(d, gradient + i), slope(hn::LoadU(d, x + i))), d, out + i);
  }
  hn::StoreN(hn::Mul(hn::LoadN(d, gradient + i, size - i), slope(hn::LoadN(d, x + i, size - i))), d, out + i, size - i);
}

}  // namespace
}  // namespace palmette::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace palmette::kernels {

HWY_EXPORT(exponentiate_simd);
HWY_EXPORT(softmax_backward_simd);
HWY_EXPORT(gate_simd);
HWY_EXPORT(gate_backward_simd);

ExpSum exponentiate(float* x, int64_t size) { return HWY_DYNAMIC_DISPATCH(exponentiate_simd)(x, size); }

void softmax_backward(float* x, float sum, float* gradient, int64_t size) {
  HWY_DYNAMIC_DISPATCH(softmax_backward_simd)(x, sum, gradient, size);
}

void gate(SigmoidGate f, const float* x, float* out, int64_t size) { HWY_DYNAMIC_DISPATCH(gate_simd)(f, x, out, size); }

void gate_backward(SigmoidGate f, const float* x, const float* gradient, float* out, int64_t size) {
  HWY_DYNAMIC_DISPATCH(gate_backward_simd)(f, x, gradient, out, size);
}

}  // namespace palmette::kernels
#endif

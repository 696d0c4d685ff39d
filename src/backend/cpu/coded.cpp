#include "backend/cpu/coded.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#define PALMETTE_WITH_VBMI2
#include "backend/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/coded.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "backend/cpu/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace palmette::kernels::HWY_NAMESPACE {
namespace {

using Words = hn::RebindToSigned<Tag>;
using Bytes = hn::Repartition<uint8_t, Tag>;
using SignedBytes = hn::Repartition<int8_t, Tag>;

// A line is four inputs of each of a strip's outputs, and so one lane for each output.
constexpr int kLineBytes = 4 * kCodedStrip, kLines = kCodedGroup / 4, kVectors = kCodedStrip / kLanes;
constexpr int kRowsAtOnce = kLanes == 16 ? 8 : (kLanes == 8 ? 4 : 2);

using GroupVectors = std::array<hn::Vec<Tag>, kCodedGroup / kLanes>;

/// Multiplies a group by its scales, and then by Sylvester's matrix over 8.
HWY_INLINE void rotate_group(const float* scales, GroupVectors& v) {
  const Tag d;
  const Words words;
  for (size_t i = 0; i < v.size(); ++i)
    v[i] = hn::Mul(hn::Mul(v[i], hn::Set(d, 0.125)), hn::LoadU(d, scales + i * kLanes));
  HWY_UNROLL(4)
  for (int span = 1; span < kLanes; span *= 2) {
    const auto lanes = hn::Iota(words, 0), bit = hn::Set(words, span);
    const auto partner = hn::IndicesFromVec(d, hn::Xor(lanes, bit));
    const auto sign = hn::IfThenElse(hn::RebindMask(d, hn::TestBit(lanes, bit)), hn::Set(d, -1), hn::Set(d, 1));
    for (auto& own : v) own = hn::MulAdd(sign, own, hn::TableLookupLanes(own, partner));
  }
  HWY_UNROLL(4)
  for (size_t span = 1; span < v.size(); span *= 2) {
    HWY_UNROLL(16)
    for (size_t i = 0; i < v.size(); ++i) {
      if ((i & span) != 0) continue;
      const auto sum = hn::Add(v[i], v[i + span]);
      v[i + span] = hn::Sub(v[i], v[i + span]);
      v[i] = sum;
    }
  }
}

void code_inputs_simd(const float* x, const float* scales, CodedInputs& out) {
  const Tag d;
  const Words words;
  GroupVectors v;
  for (size_t i = 0; i < v.size(); ++i) v[i] = hn::LoadU(d, x + i * kLanes);
  if (scales != nullptr) rotate_group(scales, v);
  auto bits = hn::BitCast(words, hn::Set(d, 0x1p-100F));  // As integers, NaN is the largest, and so reaches the step.
  for (const auto& own : v) bits = hn::Max(bits, hn::BitCast(words, hn::Abs(own)));
  const auto largest = std::bit_cast<float>(hn::ReduceMax(words, bits));
  const hn::Rebind<int8_t, Tag> narrow;
  auto sum = hn::Zero(words);
  for (size_t i = 0; i < v.size(); ++i) {
    const auto whole = hn::NearestInt(hn::Mul(v[i], hn::Set(d, 127 / largest)));
    hn::StoreU(hn::DemoteTo(narrow, whole), narrow, out.values + i * kLanes);
    sum = hn::Add(sum, whole);
  }
  out.step = largest / 127;
  out.start = static_cast<int32_t>(-int64_t{kLevelBias} * hn::ReduceSum(words, sum));
}

/// Some bits of each code of a line, moved up by kShift. A plane's bytes each hold those of 8 / kWidth lines.
template <int kWidth, int kShift, int kLine>
HWY_INLINE hn::Vec<Bytes> plane_bits(const uint8_t* plane) {
  constexpr int kEach = 8 / kWidth, kDown = kLine % kEach * kWidth - kShift;
  const hn::Repartition<uint16_t, Tag> halves;
  auto all = hn::BitCast(halves, hn::LoadU(Bytes(), plane + kLine / kEach * kLineBytes));
  if constexpr (kDown > 0) all = hn::ShiftRight<kDown>(all);
  if constexpr (kDown < 0) all = hn::ShiftLeft<-kDown>(all);
  return hn::And(hn::BitCast(Bytes(), all), hn::Set(Bytes(), ((1 << kWidth) - 1) << kShift));
}

/// One vector of a line's biased levels. Those of 5 bits lack half of the bias.
template <int kBits, int kLine>
HWY_INLINE hn::Vec<Bytes> levels_of(const uint8_t* tile, hn::Vec<Bytes> table) {
  if constexpr (kBits == 8) {
    return hn::LoadU(Bytes(), tile + kLine * kLineBytes);
  } else {
    constexpr int kLow = kBits < 4 ? 2 : 4;
    auto codes = plane_bits<kLow, 0, kLine>(tile);
    if constexpr (kBits > kLow) codes = hn::Or(codes, plane_bits<kBits - kLow, kLow, kLine>(tile + 128 * kLow));
    if constexpr (kBits <= 4) codes = hn::TableLookupBytes(table, codes);
    return codes;
  }
}

HWY_INLINE hn::Vec<SignedBytes> four_inputs(const CodedInputs& x, int64_t line) {
  int32_t four = 0;
  std::memcpy(&four, x.values + 4 * line, sizeof(four));
  return hn::BitCast(SignedBytes(), hn::Set(Words(), four));
}

/// Adds to each lane the products of two lines.
HWY_INLINE hn::Vec<Words> add_products(hn::Vec<Words> sum, hn::Vec<Bytes> w0, hn::Vec<SignedBytes> x0,
                                       hn::Vec<Bytes> w1, hn::Vec<SignedBytes> x1) {
#if (HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3) && !defined(PALMETTE_OLD_HIGHWAY)
  const hn::Repartition<int16_t, Tag> halves;
  const auto fours = hn::Add(hn::SatWidenMulPairwiseAdd(halves, w0, x0), hn::SatWidenMulPairwiseAdd(halves, w1, x1));
  return hn::Add(sum, hn::WidenMulPairwiseAdd(Words(), fours, hn::Set(halves, 1)));
#else
  return hn::SumOfMulQuadAccumulate(Words(), w1, x1, hn::SumOfMulQuadAccumulate(Words(), w0, x0, sum));
#endif
}

template <int kRows>
using Sums = std::array<std::array<hn::Vec<Words>, kVectors>, kRows>;

/// With fewer than 32 registers, an unrolled loop over expanded levels would spill its sums.
template <int kBits>
constexpr bool kUnrolled = kBits < 8 || kLanes == 16;

/// Adds two lines from kLine on, or if kUnrolled all the rest. `tile` may begin after some `skipped` lines.
template <int kBits, int kRows, int kLine = 0>
HWY_INLINE void add_lines(const uint8_t* tile, hn::Vec<Bytes> table, const CodedInputs* x, int64_t groups,
                          Sums<kRows>& sums, int64_t skipped = 0) {
  std::array<hn::Vec<Bytes>, kVectors> first, second;
  HWY_UNROLL(4)
  for (int j = 0; j < kVectors; ++j) {
    first[j] = levels_of<kBits, kLine>(tile + j * 4 * kLanes, table);
    second[j] = levels_of<kBits, kLine + 1>(tile + j * 4 * kLanes, table);
  }
  HWY_UNROLL(8)
  for (int i = 0; i < kRows; ++i) {
    const auto x0 = four_inputs(x[i * groups], skipped + kLine), x1 = four_inputs(x[i * groups], skipped + kLine + 1);
    HWY_UNROLL(4)
    for (int j = 0; j < kVectors; ++j) sums[i][j] = add_products(sums[i][j], first[j], x0, second[j], x1);
  }
  if constexpr (kUnrolled<kBits> && kLine + 2 < kLines)
    add_lines<kBits, kRows, kLine + 2>(tile, table, x, groups, sums);
}

template <int kBits, int kRows>
HWY_NOINLINE void multiply_rows(const CodedStrip& strip, const CodedInputs* x, float* out) {
  constexpr int64_t kAhead = 4096;  // Bytes. The next strip follows this one.
  const Tag d;
  const auto table = hn::LoadDup128(Bytes(), strip.levels);
  std::fill_n(out, kRows * kCodedStrip, 0.0F);
  for (int64_t g = 0; g < strip.groups; ++g) {
    const uint8_t* tile = strip.codes + g * 128 * kBits;
    Sums<kRows> sums;
    HWY_UNROLL(8)
    for (int i = 0; i < kRows; ++i)
      sums[i].fill(hn::Set(Words(), x[i * strip.groups + g].start / (kBits == 5 ? 2 : 1)));
    if constexpr (!kUnrolled<kBits>) {
      HWY_UNROLL(1)
      for (int64_t line = 0; line < kLines; line += 2)
        add_lines<kBits, kRows>(tile + line * kLineBytes, table, x + g, strip.groups, sums, line);
    } else {
      for (int i = 0; kBits < 8 && i < 2 * kBits; ++i) __builtin_prefetch(tile + kAhead + i * kLineBytes);
      add_lines<kBits, kRows>(tile, table, x + g, strip.groups, sums);
    }
    HWY_UNROLL(4)
    for (int j = 0; j < kVectors; ++j) {
      const auto narrow = hn::LoadU(hn::Rebind<int8_t, Tag>(), strip.steps + g * kCodedStrip + j * kLanes);
      const auto steps = hn::ConvertTo(d, hn::PromoteTo(Words(), narrow));
      HWY_UNROLL(8)
      for (int i = 0; i < kRows; ++i) {
        float* total = out + i * kCodedStrip + j * kLanes;
        const auto scale = hn::Mul(steps, hn::Set(d, x[i * strip.groups + g].step));
        hn::StoreU(hn::MulAdd(hn::ConvertTo(d, sums[i][j]), scale, hn::LoadU(d, total)), d, total);
      }
    }
  }
}

template <int kBits>
void multiply_all_rows(const CodedStrip& strip, const CodedInputs* x, int64_t rows, float* out) {
  int64_t row = 0;
  if constexpr (kBits == 8) {
    for (; row + kRowsAtOnce <= rows; row += kRowsAtOnce)
      multiply_rows<kBits, kRowsAtOnce>(strip, x + row * strip.groups, out + row * kCodedStrip);
  }
  for (; row < rows; ++row) multiply_rows<kBits, 1>(strip, x + row * strip.groups, out + row * kCodedStrip);
}

template <int kBits, int... kLine>
void expand_tiles(const CodedStrip& strip, uint8_t* out, std::integer_sequence<int, kLine...> /*lines*/) {
  const Bytes bytes;
  const auto table = hn::LoadDup128(bytes, strip.levels), rest = hn::Set(bytes, kBits == 5 ? kLevelBias / 2 : 0);
  for (int64_t g = 0; g < strip.groups; ++g) {
    for (int64_t j = 0; j < kLineBytes; j += 4 * kLanes) {
      const uint8_t* tile = strip.codes + g * 128 * kBits + j;
      (hn::StoreU(hn::Add(levels_of<kBits, kLine>(tile, table), rest), bytes,
                  out + (g * kLines + kLine) * kLineBytes + j),
       ...);
    }
  }
}

void expand_strip_simd(const CodedStrip& strip, uint8_t* out) {
  constexpr std::make_integer_sequence<int, kLines> kAll;
  if (strip.bits == 2) expand_tiles<2>(strip, out, kAll);
  if (strip.bits == 3) expand_tiles<3>(strip, out, kAll);
  if (strip.bits == 4) expand_tiles<4>(strip, out, kAll);
  if (strip.bits == 5) expand_tiles<5>(strip, out, kAll);
  if (strip.bits == 6) expand_tiles<6>(strip, out, kAll);
}

void spread_levels_simd(const uint8_t* kept, const uint64_t* masks, int64_t lines, uint8_t* out) {
  for (int64_t line = 0; line < lines; ++line, out += kLineBytes) {
#if HWY_TARGET <= HWY_AVX3_DL
    auto next = hn::LoadU(Bytes(), kept);
    asm("" : "+v"(next.raw));  // Zen 4 and 5 take several times longer to expand from memory.
    const auto mask = hn::LoadMaskBits(Bytes(), reinterpret_cast<const uint8_t*>(masks + line));
    hn::StoreU(hn::IfThenElse(mask, hn::Expand(next, mask), hn::Set(Bytes(), kLevelBias)), Bytes(), out);
    kept += std::popcount(masks[line]);
#else
    std::fill_n(out, kLineBytes, kLevelBias);
    for (uint64_t mask = masks[line]; mask != 0; mask &= mask - 1) out[std::countr_zero(mask)] = *kept++;
#endif
  }
}

void multiply_strip_simd(const CodedStrip& strip, const CodedInputs* x, int64_t rows, float* out) {
  static constexpr std::array kByBits = {&multiply_all_rows<2>, &multiply_all_rows<3>, &multiply_all_rows<4>,
                                         &multiply_all_rows<5>, &multiply_all_rows<6>, &multiply_all_rows<8>};
  kByBits.at(std::min(strip.bits, 7) - 2)(strip, x, rows, out);
}

}  // namespace
}  // namespace palmette::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace palmette::kernels {

HWY_EXPORT(code_inputs_simd);
HWY_EXPORT(expand_strip_simd);
HWY_EXPORT(spread_levels_simd);
HWY_EXPORT(multiply_strip_simd);

void code_inputs(const float* x, const float* scales, CodedInputs& out) {
  HWY_DYNAMIC_DISPATCH(code_inputs_simd)(x, scales, out);
}

void expand_strip(const CodedStrip& strip, uint8_t* out) { HWY_DYNAMIC_DISPATCH(expand_strip_simd)(strip, out); }

void spread_levels(const uint8_t* kept, const uint64_t* masks, int64_t lines, uint8_t* out) {
  HWY_DYNAMIC_DISPATCH(spread_levels_simd)(kept, masks, lines, out);
}

void multiply_strip(const CodedStrip& strip, const CodedInputs* x, int64_t rows, float* out) {
  HWY_DYNAMIC_DISPATCH(multiply_strip_simd)(strip, x, rows, out);
}

}  // namespace palmette::kernels
#endif

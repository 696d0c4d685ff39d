// The operations that Highway lacks before 1.2, as in Debian 12. Only loops-inl.h includes this, once for each target.
namespace hn {

using namespace hwy::HWY_NAMESPACE;

template <class D>
HWY_INLINE Vec<D> LoadNOr(Vec<D> rest, D d, const TFromD<D>* from, size_t count) {
  if (count >= Lanes(d)) return LoadU(d, from);
#if HWY_MEM_OPS_MIGHT_FAULT
  constexpr bool kMasks = false;
#else
  constexpr bool kMasks = sizeof(TFromD<D>) >= 4 || HWY_TARGET <= HWY_AVX3;
#endif
  if constexpr (kMasks) return IfThenElse(FirstN(d, count), MaskedLoad(FirstN(d, count), d, from), rest);
  HWY_ALIGN TFromD<D> lanes[MaxLanes(D())];
  Store(rest, d, lanes);
  for (size_t i = 0; i < count; ++i) lanes[i] = from[i];
  return Load(d, lanes);
}

template <class D>
HWY_INLINE Vec<D> LoadN(D d, const TFromD<D>* from, size_t count) {
  return LoadNOr(Zero(d), d, from, count);
}

template <class D>
HWY_INLINE void StoreN(Vec<D> v, D d, TFromD<D>* to, size_t count) {
  if (count >= Lanes(d)) return StoreU(v, d, to);
  HWY_ALIGN TFromD<D> lanes[MaxLanes(D())];
  Store(v, d, lanes);
  for (size_t i = 0; i < count; ++i) to[i] = lanes[i];
}

template <class D>
HWY_INLINE TFromD<D> ReduceSum(D d, Vec<D> v) {
  return GetLane(SumOfLanes(d, v));
}

template <class D>
HWY_INLINE TFromD<D> ReduceMin(D d, Vec<D> v) {
  return GetLane(MinOfLanes(d, v));
}

template <class D>
HWY_INLINE TFromD<D> ReduceMax(D d, Vec<D> v) {
  return GetLane(MaxOfLanes(d, v));
}

/// a[first], b[first], a[first + 1], ... for half a vector of each.
template <class D>
HWY_INLINE Vec<D> InterleaveWhole(D d, Vec<D> a, Vec<D> b, int32_t first) {
  const RebindToSigned<D> words;
  const auto from = IndicesFromVec(d, ShiftRight<1>(Iota(words, 2 * first)));
  return OddEven(TableLookupLanes(b, from), TableLookupLanes(a, from));
}

template <class D>
HWY_INLINE Vec<D> InterleaveWholeLower(D d, Vec<D> a, Vec<D> b) {
  if constexpr (sizeof(a) <= 16) return InterleaveLower(d, a, b);
  return InterleaveWhole(d, a, b, 0);
}

template <class D>
HWY_INLINE Vec<D> InterleaveWholeUpper(D d, Vec<D> a, Vec<D> b) {
  if constexpr (sizeof(a) <= 16 && MaxLanes(D()) > 1) return InterleaveUpper(d, a, b);
  return InterleaveWhole(d, a, b, MaxLanes(d) / 2);
}

/// For floats: consecutive lanes of `v` go to the lanes of the mask, and the others are zero.
template <class V, class M>
HWY_INLINE V Expand(V v, M mask) {
#if HWY_TARGET <= HWY_AVX3
  return V{_mm512_maskz_expand_ps(mask.raw, v.raw)};
#else
  using D = DFromV<V>;
  static constexpr auto kSources = [] {
    std::array<std::array<int32_t, MaxLanes(D())>, size_t{1} << MaxLanes(D())> table{};
    for (size_t bits = 0; bits < table.size(); ++bits) {
      for (size_t i = 0; i < table[0].size(); ++i) table[bits][i] = std::popcount(bits & ((size_t{1} << i) - 1));
    }
    return table;
  }();
  uint8_t bits[8] = {};
  StoreMaskBits(D(), mask, bits);
  return IfThenElseZero(mask, TableLookupLanes(v, SetTableIndices(D(), kSources[bits[0]].data())));
#endif
}

template <class D, class A, class B>
HWY_INLINE Vec<D> SumOfMulQuadAccumulate(D d, A unsigned_bytes, B signed_bytes, Vec<D> sum) {
  Vec<D> a = BitCast(d, unsigned_bytes), b = BitCast(d, signed_bytes);
  for (int i = 0; i < 4; ++i, a = ShiftRight<8>(a), b = ShiftRight<8>(b))
    sum = Add(sum, Mul(And(a, Set(d, 0xFF)), ShiftRight<24>(ShiftLeft<24>(b))));
  return sum;
}

}  // namespace hn

// Comes before any Highway header. Leaves AVX-512, AVX2, NEON and the compiler's baseline: the kernels keep vectors
// in arrays, which rules out SVE and RVV, and the other x86 levels would only add build time.
#pragma once

#define HWY_DISABLED_TARGETS                                                                                       \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_NEON_BF16 | HWY_ALL_SVE | \
   HWY_RVV)

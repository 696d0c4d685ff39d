// Comes before any Highway header. Leaves AVX-512, AVX2, NEON and the compiler's baseline: the kernels keep vectors
// in arrays, which rules out SVE and RVV, and the other x86 levels would only add build time. A file that gains from
// AVX-512's instructions for bytes and halves defines PALMETTE_WITH_VBMI2 first.
#pragma once

#ifdef PALMETTE_WITH_VBMI2
#define PALMETTE_UNUSED_AVX512 (HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)
#else
#define PALMETTE_UNUSED_AVX512 (HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)
#endif

#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | PALMETTE_UNUSED_AVX512 | HWY_NEON_BF16 | HWY_ALL_SVE | HWY_RVV)

// The AVX-512 kernels through SIMDe, for build machines that have only AVX2.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512.h>

// SIMDe 0.8.2 lacks these three.
static inline __m256i emulated_cvtps_ph(simde__m512 values) {
  __m256 halves[2];
  __builtin_memcpy(halves, &values, sizeof values);
  return _mm256_set_m128i(_mm256_cvtps_ph(halves[1], _MM_FROUND_TO_NEAREST_INT),
                          _mm256_cvtps_ph(halves[0], _MM_FROUND_TO_NEAREST_INT));
}

template <int kOrder>
static inline simde__m512i emulated_shuffle_epi32(simde__m512i words) {
  __m256i halves[2];
  __builtin_memcpy(halves, &words, sizeof words);
  for (__m256i& half : halves) half = _mm256_shuffle_epi32(half, kOrder);
  __builtin_memcpy(&words, halves, sizeof words);
  return words;
}

static inline simde__m512i emulated_cvtepu32_epi64(__m256i words) {
  const __m256i halves[2] = {_mm256_cvtepu32_epi64(_mm256_castsi256_si128(words)),
                             _mm256_cvtepu32_epi64(_mm256_extracti128_si256(words, 1))};
  return simde_mm512_loadu_si512(halves);
}

#undef _mm512_cvtepu32_epi64
#define _mm512_cvtepu32_epi64(words) emulated_cvtepu32_epi64(words)
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(values, rounding) emulated_cvtps_ph(values)
#undef _mm512_shuffle_epi32
#define _mm512_shuffle_epi32(words, order) emulated_shuffle_epi32<order>(words)

#include "cpu/avx512.cpp"

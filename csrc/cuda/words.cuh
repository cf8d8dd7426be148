// From values to the 32-bit words that store them, several elements at a time.
#pragma once

#include "cuda/grid.cuh"

namespace samefeed::cuda {

// The word that begins `bytes` % 4 into `low`, and goes on in `high`. It is one instruction.
SF_DEVICE uint32_t funnel_shift(uint32_t low, uint32_t high, unsigned bytes) {
  return uint32_t((uint64_t(high) << 32 | low) >> 8 * (bytes % 4));
}

// The elements of one 32-bit word.
template <class Format>
SF_DEVICE uint32_t encode_word(Format, const typename Format::Value* values) {
  using Bits = typename Format::Bits;
  if constexpr (sizeof(Bits) == 4) {
    return bit_cast<uint32_t>(*values);
  } else {
    uint32_t word = 0;
    SF_UNROLL
    for (unsigned i = 0; i < 4 / sizeof(Bits); ++i) {
      word |= uint32_t(Format::encode(values[i])) << 8 * sizeof(Bits) * i;
    }
    return word;
  }
}

// Newer GPUs round two floats in one instruction, to the same bits.
#if __CUDA_ARCH__ >= 800
SF_DEVICE uint32_t encode_word(Float16, const float* values) {
  uint32_t word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(values[1]), "f"(values[0]));
  return word;
}

SF_DEVICE uint32_t encode_word(BFloat16, const float* values) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(values[1]), "f"(values[0]));
  return word;
}
#endif

#if __CUDA_ARCH__ >= 900
SF_DEVICE uint32_t encode_word(Float8E4M3, const float* values) {
  uint16_t low, high;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(values[1]), "f"(values[0]));
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(values[3]), "f"(values[2]));
  return low | uint32_t(high) << 16;
}

SF_DEVICE uint32_t encode_word(Float8E5M2, const float* values) {
  uint16_t low, high;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(low) : "f"(values[1]), "f"(values[0]));
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(high) : "f"(values[3]), "f"(values[2]));
  return low | uint32_t(high) << 16;
}
#endif

// Two float32 of any size, but not NaN, rounded to a 16-bit format.
template <class Format>
SF_DEVICE uint32_t narrow_word(Format format, uint32_t first, uint32_t second) {
  const float values[] = {bit_cast<float>(first), bit_cast<float>(second)};
#if __CUDA_ARCH__ >= 800
  return encode_word(format, values);
#else
  return format.encode_any(values[0]) | uint32_t(format.encode_any(values[1])) << 16;
#endif
}

// Which bounds a value may pass.
enum class Clamp { kNever, kAbove, kBoth };

template <Clamp kClamp, class Format>
SF_DEVICE uint32_t clamp_word(Format format, const float* values, const Scaling<float>& bounds) {
  float clamped[4 / sizeof(typename Format::Bits)];
  SF_UNROLL
  for (float& value : clamped) {
    value = *values++;
    if (kClamp == Clamp::kBoth) value = clamp(value, bounds.lowest, bounds.highest);
    if (kClamp == Clamp::kAbove) value = fminf(value, bounds.highest);
  }
  return encode_word(format, clamped);
}

#if __CUDA_ARCH__ >= 800
SF_DEVICE void raise_pair(Float16, uint32_t& word, uint32_t lowest) {
  asm("max.f16x2 %0, %0, %1;" : "+r"(word) : "r"(lowest));
}

SF_DEVICE void lower_pair(Float16, uint32_t& word, uint32_t highest) {
  asm("min.f16x2 %0, %0, %1;" : "+r"(word) : "r"(highest));
}

SF_DEVICE void raise_pair(BFloat16, uint32_t& word, uint32_t lowest) {
  asm("max.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(lowest));
}

SF_DEVICE void lower_pair(BFloat16, uint32_t& word, uint32_t highest) {
  asm("min.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(highest));
}

// 16-bit floats are clamped after rounding, two to an instruction. The order does not matter,
// since rounding is monotonic and the bounds are values of the format.
template <Clamp kClamp, int kMantissa>
SF_DEVICE uint32_t clamp_word(Narrow<uint16_t, kMantissa, true> format, const float* values,
                              const Scaling<float>& bounds) {
  const float lowest[] = {bounds.lowest, bounds.lowest},
              highest[] = {bounds.highest, bounds.highest};
  uint32_t word = encode_word(format, values);
  if (kClamp == Clamp::kBoth) raise_pair(format, word, encode_word(format, lowest));
  if (kClamp != Clamp::kNever) lower_pair(format, word, encode_word(format, highest));
  return word;
}
#endif

}  // namespace samefeed::cuda

// A field's stream as 16-byte vectors: vector v holds bytes 16v to 16v + 15 of its elements.
#pragma once

#include <type_traits>

#include "cuda/grid.cuh"

namespace samefeed::cuda {

using Vector = Block;

SF_DEVICE Vector vector_of(uint64_t low, uint64_t high) {
  return {{uint32_t(low), uint32_t(low >> 32), uint32_t(high), uint32_t(high >> 32)}};
}

// Bytes `offset` and up of a block, as far as the end of their half.
SF_DEVICE uint64_t bytes_from(const Block& block, unsigned offset) {
  return (offset & 8 ? block.high() : block.low()) >> 8 * (offset & 7);
}

// Shifts rather than pointers, here and below, so that the arrays stay in registers.
template <class Draw>
SF_DEVICE Draw draw_at(const Block* blocks, int i) {
  constexpr int kPerBlock = kBlockBytes / sizeof(Draw);
  const Block& block = blocks[i / kPerBlock];
  const int byte = i % kPerBlock * int(sizeof(Draw));
  if constexpr (sizeof(Draw) == 16) {
    return {block.low(), block.high()};
  } else if constexpr (sizeof(Draw) == 8) {
    return byte ? block.high() : block.low();
  } else {
    return Draw(block.word[byte / 4] >> byte % 4 * 8);
  }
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

SF_DEVICE uint32_t clamp_word(Float16, uint32_t word, uint32_t least, uint32_t most) {
  asm("max.f16x2 %0, %0, %1;" : "+r"(word) : "r"(least));
  asm("min.f16x2 %0, %0, %1;" : "+r"(word) : "r"(most));
  return word;
}

SF_DEVICE uint32_t clamp_word(BFloat16, uint32_t word, uint32_t least, uint32_t most) {
  asm("max.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(least));
  asm("min.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(most));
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

template <class Sampler, class Format>
SF_DEVICE Vector sample_vector(const Key& key, uint64_t id, const Sampler& sampler, Format,
                               uint64_t index) {
  using Draw = typename Sampler::Draw;
  constexpr int kElements = kBlockBytes / sizeof(typename Format::Bits);
  constexpr int kDrawBytes = kElements * sizeof(Draw);

  Block blocks[(kDrawBytes + kBlockBytes - 1) / kBlockBytes];
  if constexpr (kDrawBytes >= kBlockBytes) {
    SF_UNROLL
    for (int b = 0; b < kDrawBytes / kBlockBytes; ++b) {
      blocks[b] = philox_block(key, id, index * (kDrawBytes / kBlockBytes) + b);
    }
  } else {  // neighbouring threads each make the block that they share, so stores stay coalesced
    constexpr unsigned kSharers = kBlockBytes / kDrawBytes;
    const Block shared = philox_block(key, id, index / kSharers);
    blocks[0] = vector_of(bytes_from(shared, unsigned(index) % kSharers * kDrawBytes), 0);
  }

  Draw draws[kElements];
  typename Sampler::Value values[kElements];
  SF_UNROLL
  for (int i = 0; i < kElements; ++i) draws[i] = draw_at<Draw>(blocks, i);
  SF_UNROLL
  for (int i = 0; i < kElements; i += Sampler::kGroup) sampler(draws + i, values + i);

  if constexpr (kElements == 2) {
    return vector_of(bit_cast<uint64_t>(values[0]), bit_cast<uint64_t>(values[1]));
  } else {
    Vector vector;
    SF_UNROLL
    for (int w = 0; w < 4; ++w) vector.word[w] = encode_word(Format{}, values + w * kElements / 4);
    return vector;
  }
}

#if __CUDA_ARCH__ >= 800
// Uniform 16-bit floats are clamped after rounding, two to an instruction. The order does not
// matter, since rounding is monotonic and the bounds are values of the format.
template <int kMantissa>
SF_DEVICE Vector sample_vector(const Key& key, uint64_t id, const Uniform<uint16_t, float>& sampler,
                               Narrow<uint16_t, kMantissa, true> format, uint64_t index) {
  const Scaling<float>& scaling = sampler.scaling;
  const auto pair = [&](float first, float second) SF_LAMBDA {
    const float values[] = {first, second};
    return encode_word(format, values);
  };
  const auto unclamped = [&](uint32_t draw) SF_LAMBDA {
    return fused(below_two(uint16_t(draw)), scaling.scale, scaling.offset);
  };
  const uint32_t least = pair(scaling.least, scaling.least);
  const uint32_t most = pair(scaling.most, scaling.most);
  Vector vector = philox_block(key, id, index);
  SF_UNROLL
  for (uint32_t& word : vector.word) {
    word = clamp_word(format, pair(unclamped(word), unclamped(word >> 16)), least, most);
  }
  return vector;
}
#endif

// 8-bit integers from 8-bit draws, four to an instruction: one by one they would not keep up
// with memory.
SF_DEVICE Vector sample_vector(const Key& key, uint64_t id,
                               const Integers<uint8_t, uint8_t, true>& sampler, Native<uint8_t>,
                               uint64_t index) {
  constexpr uint32_t kEach = 0x01010101u;
  const uint8_t low = uint8_t(sampler.range.low), span = uint8_t(sampler.range.count - 1);
  // A signed range that crosses zero is moved up by 128 and back, so no byte carries into the next.
  const uint8_t bias = low + span > 0xff ? 0x80 : 0;
  Vector vector = philox_block(key, id, index);
  SF_UNROLL
  for (uint32_t& word : vector.word) {
    const uint32_t drawn = word >> sampler.range.spare_bits & span * kEach;
    word = (drawn + (low ^ bias) * kEach) ^ bias * kEach;
  }
  return vector;
}

// Calls `next()` for each element in turn.
template <class Next>
SF_DEVICE Vector collect_vector(unsigned item_bytes, Next&& next) {
  uint64_t low = 0, high = 0;
  SF_NO_UNROLL
  for (unsigned byte = 0; byte < kBlockBytes; byte += item_bytes) {
    const uint64_t placed = next() << 8 * (byte & 7);
    low |= byte < 8 ? placed : 0;
    high |= byte < 8 ? 0 : placed;
  }
  return vector_of(low, high);
}

SF_DEVICE uint64_t prefix_length(const Key& key, const Recipe& recipe, uint64_t line) {
  const unsigned bytes = recipe.draw_bytes;  // 8 at most: no line has 2^48 elements
  const unsigned per_block = kBlockBytes / bytes;
  const Block block = philox_block(key, recipe.id, line / per_block);
  const uint64_t draw = bytes_from(block, unsigned(line % per_block) * bytes) << (64 - 8 * bytes);
  return recipe.mask.lengths.low + scale_draw(draw, recipe.mask.lengths.count);
}

SF_DEVICE Vector prefix_vector(const Key& key, const Recipe& recipe, uint64_t index) {
  const unsigned bytes = item_size(recipe.made);
  const uint64_t first = index * (kBlockBytes / bytes), width = recipe.mask.width;
  const uint64_t one = recipe.mask.one >> (64 - 8 * bytes);
  uint64_t line = first / width, column = first % width, length = 0;
  bool known = false;
  return collect_vector(bytes, [&]() SF_LAMBDA {
    if (!known) length = prefix_length(key, recipe, line++);
    const uint64_t element = column < length ? one : 0;
    known = ++column < width;
    if (!known) column = 0;
    return element;
  });
}

SF_DEVICE Vector pattern_vector(const Recipe& recipe, uint64_t index) {
  const unsigned bytes = item_size(recipe.made);
  const auto* elements = static_cast<const char*>(recipe.pattern.elements);
  uint64_t at = index * (kBlockBytes / bytes) % recipe.pattern.period;
  return collect_vector(bytes, [&]() SF_LAMBDA {
    const uint64_t element = load_element(elements + at * bytes, bytes);
    if (++at == recipe.pattern.period) at = 0;
    return element;
  });
}

SF_DEVICE Vector any_vector(const Key& key, const Recipe& recipe, uint64_t index) {
  if (recipe.kind == Kind::kPrefix) return prefix_vector(key, recipe, index);
  if (recipe.kind == Kind::kPattern) return pattern_vector(recipe, index);
  if (recipe.kind == Kind::kScalar) return vector_of(recipe.scalar, recipe.scalar);
  return visit_sampler(recipe, [&](auto sampler, auto format) SF_LAMBDA {
    return sample_vector(key, recipe.id, sampler, format, index);
  });
}

// The hot loop: out[i] = make(first + i), for this thread's share of `count` vectors.
template <class Make>
SF_DEVICE void store_vectors(Vector* out, uint64_t first, uint64_t count, unsigned thread,
                             unsigned threads, Make&& make) {
  SF_NO_UNROLL
  for (uint64_t i = thread; i < count; i += threads) out[i] = make(first + i);
}

}  // namespace samefeed::cuda

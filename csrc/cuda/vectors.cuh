// A field's stream as 16-byte vectors: vector v holds bytes 16v to 16v + 15 of its elements.
#pragma once

#include <type_traits>

#include "cuda/words.cuh"

namespace samefeed::cuda {

using Vector = Block;

// A run is vectors that lie between two multiples of `kRunVectors`. Their counters have the same
// high word, whatever the width of a draw. In phase, a thread goes through one in multiples of
// `kRunStep`, and so always takes the same part of a block that is shared.
constexpr uint32_t kRunVectors = 1u << 30, kRunStep = 8;

SF_DEVICE Vector vector_of(uint64_t low, uint64_t high) {
  return {{uint32_t(low), uint32_t(low >> 32), uint32_t(high), uint32_t(high >> 32)}};
}

// Bytes `offset` and up of a block, as far as the end of their half.
SF_DEVICE uint64_t bytes_from(const Block& block, unsigned offset) {
  return (offset & 8 ? block.high() : block.low()) >> 8 * (offset & 7);
}

// What a vector of float32 becomes in 16 bits.
struct alignas(8) HalfVector {
  uint32_t word[2];
};

// The cell that begins `phase` bytes into `front`, and goes on in `back`. That is not 0, and is a
// multiple of `kItemBytes`.
template <unsigned kItemBytes, class Cell>
SF_DEVICE Cell straddle(const Cell& front, const Cell& back, unsigned phase) {
  constexpr unsigned kWords = sizeof(Cell) / 4;
  if (2 * kItemBytes == sizeof(Cell)) phase = kItemBytes;
  uint32_t words[2 * kWords];
  SF_UNROLL
  for (unsigned w = 0; w < kWords; ++w) words[w] = front.word[w], words[kWords + w] = back.word[w];
  SF_UNROLL
  for (unsigned by = kWords / 2; by > 0; by /= 2) {
    SF_UNROLL
    for (unsigned w = 0; w < kWords + by; ++w) words[w] = phase & 4 * by ? words[w + by] : words[w];
  }
  Cell cell;
  SF_UNROLL
  for (unsigned w = 0; w < kWords; ++w) {
    cell.word[w] = kItemBytes < 4 ? funnel_shift(words[w], words[w + 1], phase) : words[w];
  }
  return cell;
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

// The draws of one vector, from the start of `blocks`.
template <class Sampler, class Format>
struct Draws {
  static constexpr unsigned kElements = kBlockBytes / sizeof(typename Format::Bits);
  static constexpr unsigned kBytes = kElements * sizeof(typename Sampler::Draw);
  static constexpr unsigned kBlocks = (kBytes + kBlockBytes - 1) / kBlockBytes;
  static constexpr unsigned kSharers = (kBlockBytes + kBytes - 1) / kBytes;  // of one block
  static_assert(kRunStep % kSharers == 0 && kRunVectors * uint64_t(kBlocks) <= uint64_t(1) << 32);

  Block blocks[kBlocks];

  // Those of vector `base` + `ahead`, in the same run. `base` is a multiple of `kSharers`, and so
  // is `ahead` - `first`. Only the counter's low word depends on `ahead`, so a loop over it keeps
  // most of Philox's first two rounds outside.
  SF_DEVICE Draws(const Key& key, uint64_t id, uint64_t base, uint32_t ahead, uint32_t first) {
    const uint64_t start = base / kSharers * kBlocks;
    const uint32_t low = uint32_t(start) + ahead / kSharers * kBlocks;
    SF_UNROLL
    for (unsigned b = 0; b < kBlocks; ++b) {
      blocks[b] = philox_block(key, id, start >> 32 << 32 | (low + b));
    }
    // Neighbouring threads each make the block that they share, so stores stay coalesced.
    if constexpr (kSharers > 1) {
      blocks[0] = vector_of(bytes_from(blocks[0], first % kSharers * kBytes), 0);
    }
  }
};

template <class Sampler, class Format>
SF_DEVICE Vector sample_vector(const Sampler& sampler, Format, const Block* blocks) {
  using Draw = typename Sampler::Draw;
  constexpr int kElements = kBlockBytes / sizeof(typename Format::Bits);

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

constexpr uint32_t kEach = 0x01010101u;  // a 1 in each byte

// 8-bit integers from 8-bit draws, four to an instruction: one by one they would not keep up
// with memory.
SF_DEVICE Vector sample_vector(const Integers<uint8_t, uint8_t, true>& sampler, Native<uint8_t>,
                               const Block* blocks) {
  const uint8_t low = uint8_t(sampler.range.low), span = uint8_t(sampler.range.count - 1);
  // A signed range that crosses zero is moved up by 128 and back, so no byte carries into the next.
  const uint8_t bias = low + span > 0xff ? 0x80 : 0;
  Vector vector = *blocks;
  SF_UNROLL
  for (uint32_t& word : vector.word) {
    const uint32_t drawn = word >> sampler.range.spare_bits & span * kEach;
    word = (drawn + (low ^ bias) * kEach) ^ bias * kEach;
  }
  return vector;
}

// Likewise for 8-bit coins.
SF_DEVICE Vector sample_vector(const Bernoulli<uint8_t, uint8_t>& sampler, Native<uint8_t>,
                               const Block* blocks) {
  const uint32_t threshold = sampler.coin.threshold * kEach;
  Vector vector = *blocks;
  SF_UNROLL
  for (uint32_t& word : vector.word) {
    // A draw is below the threshold if adding that to its complement carries out of the byte.
    const uint32_t low_sum = (~word & 0x7f * kEach) + (threshold & 0x7f * kEach);
    const uint32_t carries = (~word & threshold) | ((~word | threshold) & low_sum);
    word = (carries >> 7 & kEach) * uint8_t(sampler.coin.one);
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

// Not part of the lambda below: `visit_sampler` is also host code, so nvcc lets it call only a
// lambda that could be constexpr.
template <class Sampler, class Format>
SF_DEVICE Vector vector_at(const Key& key, uint64_t id, const Sampler& sampler, Format format,
                           uint64_t index) {
  const uint32_t ahead = index % Draws<Sampler, Format>::kSharers;
  const Draws<Sampler, Format> draws(key, id, index - ahead, ahead, ahead);
  return sample_vector(sampler, format, draws.blocks);
}

SF_DEVICE Vector any_vector(const Key& key, const Recipe& recipe, uint64_t index) {
  switch (recipe.kind) {
    case RecipeKind::kPrefix:
      return prefix_vector(key, recipe, index);
    case RecipeKind::kPattern:
      return pattern_vector(recipe, index);
    case RecipeKind::kScalar:
      return vector_of(recipe.scalar, recipe.scalar);
    case RecipeKind::kSampled:
      return visit_sampler(recipe, [&](auto sampler, auto format) SF_LAMBDA {
        return vector_at(key, recipe.id, sampler, format, index);
      });
    case RecipeKind::kTable:  // made an element at a time, in tables.cuh
      break;
  }
  __builtin_unreachable();
}

}  // namespace samefeed::cuda

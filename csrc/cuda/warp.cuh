// Values that pass between the lanes of a warp. All 32 lanes must make each call together.
#pragma once

#include "cuda/grid.cuh"

namespace samefeed::cuda {

constexpr unsigned kAllLanes = 0xffffffffu;

SF_DEVICE unsigned lane_in_warp() { return threadIdx.x % kWarp; }

// `lane` is taken modulo 32.
SF_DEVICE uint32_t from_lane(uint32_t word, unsigned lane) {
  return __shfl_sync(kAllLanes, word, lane);
}

SF_DEVICE int64_t from_lane(int64_t word, unsigned lane) {
  const uint32_t low = from_lane(uint32_t(word), lane);
  return int64_t(low | uint64_t(from_lane(uint32_t(word >> 32), lane)) << 32);
}

// A bit for each lane.
SF_DEVICE uint32_t lanes_where(bool condition) { return __ballot_sync(kAllLanes, condition); }

// Where the assembler cannot see that the lanes are together, it adds a second copy of each
// shuffle. These two tell it: of a place in the code, and of a `word` that a branch depends on.
SF_DEVICE void converge() { __syncwarp(); }
SF_DEVICE uint32_t uniform(uint32_t word) { return from_lane(word, 0); }

// A value that all lanes agree on, kept in one register: each lane has one of its words. Nor can
// the compiler keep what follows from it, as it would for a loop.
template <class Value>
class HeldByWarp {
 public:
  SF_DEVICE explicit HeldByWarp(const Value& value) {
    const Words words = bit_cast<Words>(value);
    SF_UNROLL
    for (unsigned w = 0; w < kWords; ++w) {
      const uint32_t word = opaque(words.word[w]);  // or they would be indexed in local memory
      own_ = lane_in_warp() == w ? word : own_;
    }
  }

  SF_DEVICE Value get() const {
    converge();
    Words words;
    SF_UNROLL
    for (unsigned w = 0; w < kWords; ++w) words.word[w] = from_lane(own_, w);
    return bit_cast<Value>(words);
  }

 private:
  static constexpr unsigned kWords = sizeof(Value) / 4;
  static_assert(kWords <= kWarp);
  struct Words {
    uint32_t word[kWords];
  };
  uint32_t own_ = 0;
};

}  // namespace samefeed::cuda

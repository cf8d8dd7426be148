// The bodies of the kernels. Each instruction set's file supplies an `Isa` for what compilers
// vectorise badly and leaves the samplers to the compiler. An `Isa` has Philox's `Lanes`, and:
//   kLanes, kGroups  counters in a vector, and vectors in flight: `count_from`, `store`
//   kHalves          float16 values that `encode_halves` and `decode_halves` convert, or 0
//   kPairs           pairs that `split_pairs` and `join_pairs` rearrange, or 0
//   kLongs           64-bit integers that `scale_to_longs` makes as `FewIntegers` would, or 0
//   kTokens          uint16 values that `widen_tokens` turns into int64, or 0
#pragma once

#include "cpu/converting.h"
#include "cpu/kernels.h"
#include "cpu/pixels.h"
#include "cpu/sampling.h"
#include "cpu/strided.h"

namespace samefeed::cpu {
namespace {  // every instruction set keeps its own copy

template <class Isa, int kGroups>
SF_INLINE void philox_groups(const Key& key, uint64_t id, uint32_t low, uint32_t high, char* out) {
  typename Isa::Words groups[kGroups][4];
  SF_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    groups[g][0] = Isa::count_from(low + g * Isa::kLanes);
    groups[g][1] = Isa::splat(high);
    groups[g][2] = Isa::splat(uint32_t(id));
    groups[g][3] = Isa::splat(uint32_t(id >> 32));
  }
  philox<Isa>(key, groups);
  SF_UNROLL
  for (int g = 0; g < kGroups; ++g) Isa::store(groups[g], out + g * Isa::kLanes * kBlockBytes);
}

template <class Isa>
void philox_loop(const Key& shared_key, uint64_t id, uint64_t first, size_t count, void* to,
                 Upcoming upcoming) {
  constexpr size_t kStride = Isa::kGroups * Isa::kLanes;
  static_assert(kTileBlocks % kStride == 0);
  const Key key = shared_key;  // a local, so that stores cannot alias it
  const uint32_t low = uint32_t(first), high = uint32_t(first >> 32);
  const size_t fetch = ceil_div(upcoming.bytes, kTileBlocks / kStride * kCacheLine) * kCacheLine;
  char* out = static_cast<char*>(to);
  size_t done = 0;
  for (size_t fetched = 0; done + kStride <= count; done += kStride) {
    for (const size_t end = fetched + fetch; fetched < end; fetched += kCacheLine) {
      __builtin_prefetch(upcoming.start + fetched, 1);
    }
    philox_groups<Isa, Isa::kGroups>(key, id, low + uint32_t(done), high, out + done * kBlockBytes);
  }
  for (; done < count; done += Isa::kLanes) {
    philox_groups<Isa, 1>(key, id, low + uint32_t(done), high, out + done * kBlockBytes);
  }
}

// Round by round over all indices: one index's rounds are a chain that would leave the core idle.
void permute_loop(const Permutation& shared, uint32_t tweak, uint64_t* __restrict indices,
                  size_t count) {
  const Permutation permutation = shared;
  alignas(kCacheLine) uint32_t low[kRowChunk], high[kRowChunk];
  for (size_t i = 0; i < count; ++i) {
    low[i] = permutation.low_of(indices[i]);
    high[i] = permutation.high_of(indices[i]);
  }
  const auto scramble = [&](auto scale) SF_LAMBDA {
    SF_KEEP_LOOP
    for (int r = 0; r < Permutation::kRounds; r += 2) {
      for (size_t i = 0; i < count; ++i) permutation.two_rounds(low[i], high[i], r, tweak, scale);
    }
  };
  if (permutation.high_size <= ShortMulHigh::kMaxFactor) {
    scramble(ShortMulHigh{});
  } else {
    scramble(Permutation::MulHigh{});
  }
  uint64_t room = 0;  // sizes are below 2^63, so the top bit says whether any index is too large
  for (size_t i = 0; i < count; ++i) {
    indices[i] = permutation.joined(low[i], high[i]);
    room |= permutation.size - 1 - indices[i];
  }
  for (size_t i = 0; room >> 63 && i < count; ++i) {
    if (indices[i] >= permutation.size) indices[i] = permutation(indices[i], tweak);
  }
}

template <class Isa>
constexpr Kernels make_kernels(const char* name) {
  return {
      name,         philox_loop<Isa>, sample_loop<Isa>, sample_columns_loop<Isa>, convert_loop<Isa>,
      permute_loop, pixels_loop,      strided_loop};
}

}  // namespace
}  // namespace samefeed::cpu

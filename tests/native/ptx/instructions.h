// What PTX instructions do, where C++ has no operator that does the same.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <limits>

using pred = bool;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using u128 = unsigned __int128;
using b8 = u8;
using b16 = u16;
using b32 = u32;
using b64 = u64;
using f32 = float;
using f64 = double;

[[noreturn]] inline void fault(const char* what) {
  fprintf(stderr, "the kernel stopped: %s\n", what);
  abort();
}

// Unlike a CPU, a GPU refuses an access that is not aligned to its whole size.
inline void* aligned(u64 address, u64 bytes) {
  if (address % bytes != 0) fault("misaligned address");
  return reinterpret_cast<void*>(address);
}

// What all threads have done so far. Tests read it, to see which path a kernel took.
struct Tally {
  u64 instructions, stores;
  u64 watch_from, watch_to;  // addresses, which a test sets
  u64 read_from, read_to;    // how far loads have reached among those
};
inline Tally tally;

inline void* loaded(u64 address, u64 bytes) {
  if (address >= tally.watch_from && address < tally.watch_to) {
    if (address < tally.read_from) tally.read_from = address;
    if (address + bytes > tally.read_to) tally.read_to = address + bytes;
  }
  return aligned(address, bytes);
}

inline void* stored(u64 address, u64 bytes) {
  ++tally.stores;
  return aligned(address, bytes);
}

// The stand-in's: it waits for the warp's other lanes, and gives the word of each.
using Exchange = const u32*(u32 mask, u32 word);

inline u32 shuffle(const u32* words, u32 lane, u32 segments) {
  if (segments != 31) fault("a shuffle within segments of a warp");
  return words[lane % 32];
}

inline u32 ballot(const u32* votes) {
  u32 lanes = 0;
  for (u32 lane = 0; lane < 32; ++lane) lanes |= votes[lane] << lane;
  return lanes;
}

inline f32 as_f32(b32 word) { return __builtin_bit_cast(f32, word); }
inline f64 as_f64(b64 word) { return __builtin_bit_cast(f64, word); }

// Not the NaN that a CPU would give, so that code which relies on that one fails.
inline b32 bits(f32 x) { return x != x ? ~b32(0) >> 1 : __builtin_bit_cast(b32, x); }
inline b64 bits(f64 x) { return x != x ? ~b64(0) >> 1 : __builtin_bit_cast(b64, x); }

// A shift by the width or more shifts everything out.
inline u64 shift_left(u64 word, u32 count) { return count < 64 ? word << count : 0; }

template <class Whole>
Whole shift_right(Whole word, u32 count) {
  return count < 8 * sizeof word ? word >> count : word < 0 ? -1 : 0;
}

inline u64 low_ones(u8 count) { return shift_left(1, count) - 1; }

inline u64 extract_bits(u64 word, u8 start, u8 count) {
  return shift_right(word, start) & low_ones(count);
}

inline u64 insert_bits(u64 field, u64 word, u8 start, u8 count) {
  const u64 mask = shift_left(low_ones(count), start);
  return (word & ~mask) | (shift_left(field, start) & mask);
}

// Each hex digit of `choice` picks one of the eight bytes, or with its top bit that byte's sign.
inline b32 permute(b32 low, b32 high, b32 choice) {
  b32 word = 0;
  for (int i = 0; i < 4; ++i, choice >>= 4) {
    const s8 byte = s8((u64(high) << 32 | low) >> 8 * (choice & 7));
    word |= b32(u8(choice & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return word;
}

// A NaN is ignored, and -0 is below +0.
template <class Real>
Real minimum(Real a, Real b) {
  return a != a || b < a || (b == a && std::signbit(b)) ? b : a;
}

template <class Real>
Real maximum(Real a, Real b) {
  return -minimum(-a, -b);
}

// As far off as a GPU may be, which is 2 floats, to one side or the other.
inline b32 rough_inverse_root(f32 x) {
  if (std::fpclassify(x) == FP_SUBNORMAL) x = std::copysign(0.0f, x);
  const f32 nearest = f32(1 / std::sqrt(f64(x)));
  return bits(nearest) + (!std::isnormal(nearest) ? 0 : bits(x) & 1 ? 2 : -2);
}

// Saturates. What a NaN gives depends on the widths, so no kernel may rely on it.
template <class Whole, class Real>
Whole truncated(Real x) {
  using Limits = std::numeric_limits<Whole>;
  if (x != x) return Whole(0x5a);
  return x >= Real(Limits::max())   ? Limits::max()
         : x <= Real(Limits::min()) ? Limits::min()
                                    : Whole(x);
}

// Pairs of narrow floats: see pairs.cpp.
b32 to_f16x2(f32 high, f32 low);
b32 to_bf16x2(f32 high, f32 low);
b16 to_e4m3x2(f32 high, f32 low);
b16 to_e5m2x2(f32 high, f32 low);
b32 each_f16x2(f32 (*operation)(f32, f32), b32 a, b32 b);
b32 each_bf16x2(f32 (*operation)(f32, f32), b32 a, b32 b);

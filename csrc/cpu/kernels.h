// The inner loops, compiled once for each instruction set. They work on tiles that stay in L1.
#pragma once

#include "core/order.h"
#include "core/recipe.h"

namespace samefeed::cpu {

// A short loop that is unrolled first is no longer vectorised.
#define SF_KEEP_LOOP _Pragma("GCC unroll 1")
// For a loop so short that counting and branching are much of it.
#define SF_UNROLL_SOME _Pragma("GCC unroll 4")

constexpr size_t kCacheLine = 64;
constexpr size_t kTileBlocks = 192;  // a multiple of what any instruction set makes at a time
constexpr size_t kMaxTileElements = kTileBlocks * kBlockBytes;
constexpr size_t kRowChunk = 256;

// Memory about to be written. Fetching it while Philox runs hides the wait for it.
struct Upcoming {
  const char* start;
  size_t bytes;
};

// How eight packed uint8 pixels become a vector of eight floats for each channel. Each half of a
// vector comes from a load of its own.
struct PixelGroup {
  static constexpr unsigned kPixels = 8;
  unsigned channels;
  bool planar;
  unsigned load_at[2];  // in bytes
  uint8_t pick[4][32];  // a byte shuffle that widens
  float centre[4][8], factor[4][8], rest[4][8];
};

// Lines of `width` pixels: `lead` of padding, `length` stored ones, and padding again.
struct PixelLines {
  const char* from;  // the first line's lowest stored pixel
  char* out;
  int64_t line_stride, prefetch_offset, plane_bytes;
  int64_t lines, width, lead, length;  // `width` is at least a group, and so is `length`, or 0
  bool mirrored;
};

// `lines` lines of `length` elements, to be written end to end. Strides are in bytes.
struct StridedLines {
  const char* from;
  char* out;
  size_t lines, length;
  int64_t line_stride, stride;

  SF_INLINE const char* line(size_t y) const { return from + int64_t(y) * line_stride; }
};

struct Kernels {
  const char* name;
  // Writes `count` blocks, rounded up to whole vectors. They must not cross a multiple of 2^32.
  void (*philox)(const Key&, uint64_t id, uint64_t first, size_t count, void* out, Upcoming);
  // Both pointers are aligned to their elements, and `count` is whole groups.
  void (*sample)(const Recipe&, const void* draws, size_t count, void* out);
  // Likewise for `Uniform` or `Normal` with a table, from `column` on. Writes the working type.
  void (*sample_columns)(const Recipe&, const void* draws, size_t count, size_t column, void* out);
  void (*convert)(DType from, DType to, const void* in, size_t count, void* out);
  // Replaces each index by its image. There are at most `kRowChunk`.
  void (*permute)(const Permutation&, uint32_t tweak, uint64_t* indices, size_t count);
  void (*pixels)(const PixelGroup&, const PixelLines&);
  // Copies elements of 1, 2, 4 or 8 bytes, or turns uint8 into float32.
  void (*strided)(unsigned item_bytes, bool to_float, const StridedLines&);
};

extern const Kernels kScalar, kAvx2, kAvx512, kNeon;

}  // namespace samefeed::cpu

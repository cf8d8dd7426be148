// Packs the elements of a strided view, such as a transposed, cropped or mirrored picture. The
// common strides are constants here, so that the compiler turns their loops into shuffles.
#pragma once

#include <cstdlib>

#include "cpu/kernels.h"

namespace samefeed::cpu {
namespace {  // every instruction set keeps its own copy

// A transposition reads from this many lines of the cache at a time. They stay in L1 even when a
// stride that is a power of two puts them all in one set.
constexpr size_t kTransposeSide = 8;

// `Out` is `In`, or holds it exactly.
template <class In, class Out>
struct Packer {
  static constexpr int64_t kIn = sizeof(In), kOut = sizeof(Out);

  static SF_INLINE void move(const char* from, char* out) {
    In in;
    memcpy(&in, from, sizeof in);
    const Out value = in;
    memcpy(out, &value, sizeof value);
  }

  template <int64_t kStep>
  static SF_INLINE void pick_line(const char* __restrict from, int64_t length,
                                  char* __restrict out) {
    SF_KEEP_LOOP
    for (int64_t x = 0; x < length; ++x) move(from + x * kStep * kIn, out + x * kOut);
  }

  // Every `kStep`-th element, as one channel of NHWC.
  template <int64_t kStep>
  static void pick(const StridedLines job) {
    for (size_t y = 0; y < job.lines; ++y) {
      pick_line<kStep>(job.line(y), int64_t(job.length), job.out + y * job.length * kOut);
    }
  }

  template <int64_t kLength>
  static SF_INLINE void short_lines(const char* __restrict from, int64_t lines, int64_t line_stride,
                                    int64_t stride, char* __restrict out) {
    SF_KEEP_LOOP
    for (int64_t y = 0; y < lines; ++y) {
      SF_UNROLL
      for (int64_t x = 0; x < kLength; ++x) {
        move(from + y * line_stride + x * stride, out + (y * kLength + x) * kOut);
      }
    }
  }

  // Lines of a pixel's few channels. The first case interleaves the planes of NCHW.
  template <int64_t kLength>
  static void channels(const StridedLines job) {
    const int64_t lines = int64_t(job.lines);
    if (job.line_stride == kIn) {
      short_lines<kLength>(job.from, lines, kIn, job.stride, job.out);
    } else {
      short_lines<kLength>(job.from, lines, job.line_stride, job.stride, job.out);
    }
  }

  static void any_strides(const StridedLines job) {
    const bool transposes = job.lines > 1 && std::abs(job.line_stride) < std::abs(job.stride);
    const size_t side = transposes ? kTransposeSide : job.length;
    const size_t band = transposes ? kCacheLine / kIn : job.lines;
    for (size_t top = 0; top < job.lines; top += band) {
      for (size_t left = 0; left < job.length; left += side) {
        const size_t right = smaller(left + side, job.length);
        for (size_t y = top; y < smaller(top + band, job.lines); ++y) {
          char* const out = job.out + y * job.length * kOut;
          SF_UNROLL_SOME
          for (size_t x = left; x < right; ++x) {
            move(job.line(y) + int64_t(x) * job.stride, out + x * kOut);
          }
        }
      }
    }
  }

  static void pack(const StridedLines job) {
    if (job.length == 2) return channels<2>(job);
    if (job.length == 3) return channels<3>(job);
    if (job.length == 4) return channels<4>(job);
    if (job.stride == -kIn) return pick<-1>(job);
    if (job.stride == kIn) return pick<1>(job);
    if (job.stride == 2 * kIn) return pick<2>(job);
    if (job.stride == 3 * kIn) return pick<3>(job);
    if (job.stride == 4 * kIn) return pick<4>(job);
    any_strides(job);
  }
};

void strided_loop(unsigned item_bytes, bool to_float, const StridedLines& lines) {
  if (to_float) return Packer<uint8_t, float>::pack(lines);
  visit_width(item_bytes, [&](auto format) {
    using Word = typename decltype(format)::Bits;
    Packer<Word, Word>::pack(lines);
  });
}

}  // namespace
}  // namespace samefeed::cpu

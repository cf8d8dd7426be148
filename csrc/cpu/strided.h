// Packs the elements of a strided view, such as a transposed, cropped or mirrored picture. The
// common strides are constants here, so that the compiler turns their loops into shuffles.
#pragma once

#include "cpu/kernels.h"

namespace samefeed::cpu {
namespace {  // every instruction set keeps its own copy

// Of a transposition, this many lines and elements are copied together: they stay in L1 even when
// a stride that is a power of two puts them all in one set of the cache.
constexpr size_t kTransposeSide = 8;

template <class Word>
SF_INLINE void copy_word(const char* from, char* out) {
  Word word;
  memcpy(&word, from, sizeof word);
  memcpy(out, &word, sizeof word);
}

// Every `kStep`-th element, as one channel of NHWC.
template <class Word, int64_t kStep>
SF_INLINE void pick_line(const char* __restrict from, int64_t length, char* __restrict out) {
  constexpr int64_t kWord = sizeof(Word);
  SF_KEEP_LOOP
  for (int64_t x = 0; x < length; ++x) copy_word<Word>(from + x * kStep * kWord, out + x * kWord);
}

template <class Word, int64_t kStep>
void pick(const StridedLines job) {
  for (size_t y = 0; y < job.lines; ++y) {
    pick_line<Word, kStep>(job.line(y), int64_t(job.length),
                           job.out + y * job.length * sizeof(Word));
  }
}

// Lines of a pixel's few channels. With a constant `line_stride` this interleaves NCHW's planes.
template <class Word, int64_t kLength>
SF_INLINE void short_lines(const char* __restrict from, int64_t lines, int64_t line_stride,
                           int64_t stride, char* __restrict out) {
  SF_KEEP_LOOP
  for (int64_t y = 0; y < lines; ++y) {
    SF_UNROLL
    for (int64_t x = 0; x < kLength; ++x) {
      copy_word<Word>(from + y * line_stride + x * stride, out + (y * kLength + x) * sizeof(Word));
    }
  }
}

template <class Word, int64_t kLength>
void channels(const StridedLines job) {
  const int64_t lines = int64_t(job.lines);
  if (job.line_stride == sizeof(Word)) {
    short_lines<Word, kLength>(job.from, lines, sizeof(Word), job.stride, job.out);
  } else {
    short_lines<Word, kLength>(job.from, lines, job.line_stride, job.stride, job.out);
  }
}

template <class Word>
void any_strides(const StridedLines job) {
  const bool transposes = job.lines > 1 && std::abs(job.line_stride) < std::abs(job.stride);
  const size_t side = transposes ? kTransposeSide : job.length;
  const size_t band = transposes ? kCacheLine / sizeof(Word) : job.lines;
  for (size_t top = 0; top < job.lines; top += band) {
    for (size_t left = 0; left < job.length; left += side) {
      const size_t right = smaller(left + side, job.length);
      for (size_t y = top; y < smaller(top + band, job.lines); ++y) {
        char* const out = job.out + y * job.length * sizeof(Word);
        SF_UNROLL_SOME
        for (size_t x = left; x < right; ++x) {
          copy_word<Word>(job.line(y) + int64_t(x) * job.stride, out + x * sizeof(Word));
        }
      }
    }
  }
}

template <class Word>
void pack_words(const StridedLines job) {
  constexpr int64_t kWord = sizeof(Word);
  if (job.length == 2) return channels<Word, 2>(job);
  if (job.length == 3) return channels<Word, 3>(job);
  if (job.length == 4) return channels<Word, 4>(job);
  if (job.stride == kWord) {
    const size_t bytes = job.length * kWord;
    for (size_t y = 0; y < job.lines; ++y) memcpy(job.out + y * bytes, job.line(y), bytes);
    return;
  }
  if (job.stride == -kWord) return pick<Word, -1>(job);
  if (job.stride == 2 * kWord) return pick<Word, 2>(job);
  if (job.stride == 3 * kWord) return pick<Word, 3>(job);
  if (job.stride == 4 * kWord) return pick<Word, 4>(job);
  any_strides<Word>(job);
}

void strided_loop(unsigned item_bytes, const StridedLines& lines) {
  visit_width(item_bytes, [&](auto format) { pack_words<typename decltype(format)::Bits>(lines); });
}

}  // namespace
}  // namespace samefeed::cpu

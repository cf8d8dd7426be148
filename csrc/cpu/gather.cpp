#include "cpu/gather.h"

#include <algorithm>

#include "cpu/isa.h"
#include "cpu/rows.h"
#include "cpu/spread.h"

namespace samefeed::cpu {
namespace {

constexpr size_t kStagingBytes = 8 << 10;
// From here on a row is worth a call of its own, and is converted from where it lies.
constexpr size_t kLongRowBytes = 512;
// Cache lines asked for ahead of use: about what a core can have in flight.
constexpr size_t kLinesAhead = 48;
// Past this many lines of a row, the hardware's prefetcher has caught on.
constexpr size_t kLinesOfRow = 8;
// Converting a row this short is over before it has, so the next is fetched whole meanwhile.
constexpr size_t kFetchedRowBytes = 4096;
// From here on a strided row is worth calls of its own.
constexpr size_t kMinStridedElements = 32;

constexpr bool is_word(size_t bytes) { return bytes <= 8 && (bytes & (bytes - 1)) == 0; }

// Shuffled rows miss the cache, so later ones are fetched while earlier ones are copied.
template <class Copy>
SF_INLINE void for_rows(const Column& column, const uint64_t* rows, size_t count, int64_t offset,
                        size_t bytes, Copy&& copy) {
  const char* const data = column.data + offset;
  const int64_t stride = column.row_stride;
  const size_t fetched = smaller(bytes, kLinesOfRow * kCacheLine);
  const size_t ahead = kLinesAhead / ceil_div(fetched, kCacheLine);
  const auto prefetch = [&](size_t i) SF_LAMBDA {
    const char* row = data + int64_t(rows[i]) * stride;
    for (size_t at = 0; at < fetched; at += kCacheLine) __builtin_prefetch(row + at);
    if (fetched > sizeof(uint64_t)) __builtin_prefetch(row + fetched - 1);
  };
  for (size_t i = 0; i < smaller(ahead, count); ++i) prefetch(i);
  for (size_t i = 0; i < count; ++i) {
    if (i + ahead < count) prefetch(i + ahead);
    copy(i, data + int64_t(rows[i]) * stride);
  }
}

// For `bytes` from kUnit to 2 * kUnit: two moves that may overlap, instead of a call.
template <size_t kUnit>
void copy_short_rows(const Column& column, const uint64_t* rows, size_t count, size_t offset,
                     size_t bytes, char* out) {
  for_rows(column, rows, count, offset, bytes, [=](size_t i, const char* row) SF_LAMBDA {
    memcpy(out + i * bytes, row, kUnit);
    memcpy(out + (i + 1) * bytes - kUnit, row + bytes - kUnit, kUnit);
  });
}

// One move a row, so the core's own look-ahead covers more rows than prefetching would.
template <size_t kBytes>
void copy_words(const Column& column, const uint64_t* rows, size_t count, size_t offset,
                char* out) {
  const char* const data = column.data + offset;
  const int64_t stride = column.row_stride;
  for (size_t i = 0; i < count; ++i)
    memcpy(out + i * kBytes, data + int64_t(rows[i]) * stride, kBytes);
}

// Packs `bytes` from `offset` of each row.
void copy_rows(const Column& column, const uint64_t* rows, size_t count, size_t offset,
               size_t bytes, char* out) {
  if (bytes == 1) return copy_words<1>(column, rows, count, offset, out);
  if (bytes == 4) return copy_words<4>(column, rows, count, offset, out);
  if (bytes == 8) return copy_words<8>(column, rows, count, offset, out);
  if (bytes < 4) return copy_short_rows<2>(column, rows, count, offset, bytes, out);
  if (bytes < 8) return copy_short_rows<4>(column, rows, count, offset, bytes, out);
  if (bytes < 16) return copy_short_rows<8>(column, rows, count, offset, bytes, out);
  if (bytes <= 32) return copy_short_rows<16>(column, rows, count, offset, bytes, out);
  for_rows(column, rows, count, offset, bytes,
           [=](size_t i, const char* row) SF_LAMBDA { memcpy(out + i * bytes, row, bytes); });
}

// Element by element, with the rows innermost: in Fortran order they are the near neighbours.
void copy_across_rows(const Column& column, const uint64_t* rows, size_t count, uint64_t first,
                      uint64_t elements, char* out) {
  const char* starts[kRowChunk];
  for (size_t i = 0; i < count; ++i) starts[i] = column.row(rows[i]);
  const auto copy = [&](size_t item_bytes) SF_LAMBDA {
    const Axis inner = column.axes[0];
    int64_t offset = 0;
    for (uint64_t e = 0, left_in_line = 0; e < elements; ++e, --left_in_line) {
      if (left_in_line == 0) {
        offset = column.element_offset(first + e);
        left_in_line = inner.size - (first + e) % inner.size;
      }
      for (size_t i = 0; i < count; ++i) {
        memcpy(out + (i * elements + e) * item_bytes, starts[i] + offset, item_bytes);
      }
      offset += inner.stride;
    }
  };
  if (!is_word(column.item_bytes)) return copy(column.item_bytes);
  visit_width(column.item_bytes,
              [&](auto format) { copy(sizeof(typename decltype(format)::Bits)); });
}

// Whether a strided row is best read by itself, since its elements share lines of the cache.
bool goes_by_lines(const Column& column, uint64_t elements) {
  const auto is_near = [](const Axis& axis) { return size_t(std::abs(axis.stride)) < kCacheLine; };
  return elements >= kMinStridedElements && is_word(column.item_bytes) &&
         std::any_of(column.axes, column.axes + column.rank, is_near);
}

// Row by row, as many whole lines at a time as the two innermost axes hold.
void copy_lines(const Column& column, const uint64_t* rows, size_t count, uint64_t first,
                uint64_t elements, bool to_float, char* out) {
  const Axis inner = column.axes[0], outer = column.rank > 1 ? column.axes[1] : Axis{1, 0};
  const size_t out_item_bytes = to_float ? sizeof(float) : column.item_bytes;
  const uint64_t end = first + elements;
  const auto copy_row = [&](size_t i, const char*) SF_LAMBDA {
    for (uint64_t e = first; e < end;) {
      const uint64_t length = smaller(inner.size - e % inner.size, end - e);
      const uint64_t lines_left = outer.size - e / inner.size % outer.size;
      const uint64_t lines = length < inner.size ? 1 : smaller((end - e) / length, lines_left);
      const char* const from = column.row(rows[i]) + column.element_offset(e);
      kernels().strided(column.item_bytes, to_float,
                        {from, out, lines, length, outer.stride, inner.stride});
      e += lines * length;
      out += lines * length * out_item_bytes;
    }
  };
  for_rows(column, rows, count, column.element_offset(first), elements * column.item_bytes,
           copy_row);
}

void swap_byte_order(char* data, size_t bytes, size_t unit) {
  const auto swap = [&](auto word, auto reversed) {
    for (char* at = data; at < data + bytes; at += sizeof word) {
      memcpy(&word, at, sizeof word);
      word = reversed(word);
      memcpy(at, &word, sizeof word);
    }
  };
  if (unit == 2) return swap(uint16_t{}, [](uint16_t x) { return __builtin_bswap16(x); });
  if (unit == 4) return swap(uint32_t{}, [](uint32_t x) { return __builtin_bswap32(x); });
  if (unit == 8) return swap(uint64_t{}, [](uint64_t x) { return __builtin_bswap64(x); });
  for (char* at = data; at < data + bytes; at += unit) std::reverse(at, at + unit);
}

// Packs elements `first`... of each row, in native byte order but not yet converted.
void pack(const Column& column, const uint64_t* rows, size_t count, uint64_t first,
          uint64_t elements, char* out) {
  const size_t bytes = elements * column.item_bytes;
  if (column.rank == 0) {
    copy_rows(column, rows, count, first * column.item_bytes, bytes, out);
  } else if (goes_by_lines(column, elements)) {
    copy_lines(column, rows, count, first, elements, false, out);
  } else {
    copy_across_rows(column, rows, count, first, elements, out);
  }
  if (column.swap_bytes) swap_byte_order(out, count * bytes, column.swap_bytes);
}

void gather_rows(const Column& column, const uint64_t* rows, size_t count, uint64_t first,
                 uint64_t elements, char* out) {
  if (column.verbatim()) return pack(column, rows, count, first, elements, out);
  if (column.rank == 0 && column.swap_bytes == 0 && elements * column.item_bytes >= kLongRowBytes) {
    const size_t offset = first * column.item_bytes, bytes = elements * column.item_bytes;
    const size_t out_bytes = elements * column.out_item_bytes();
    return for_rows(column, rows, count, offset, bytes, [&](size_t i, const char* row) SF_LAMBDA {
      if (i + 1 < count && bytes <= kFetchedRowBytes) {
        const char* const next = column.row(rows[i + 1]) + offset;
        for (size_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(next + at);
      }
      kernels().convert(column.from, column.to, row, elements, out + i * out_bytes);
    });
  }
  // Pixels: in one pass, the waits for them and for the output overlap.
  if (column.from == DType::kUInt8 && column.to == DType::kFloat32 &&
      goes_by_lines(column, elements)) {
    return copy_lines(column, rows, count, first, elements, true, out);
  }
  // Anything else takes several passes, so it goes in parts that stay in L1.
  alignas(kCacheLine) char staging[kStagingBytes];
  const uint64_t room = larger<uint64_t>(kStagingBytes / column.item_bytes, 1);
  const size_t together = larger<uint64_t>(room / elements, 1);
  for (size_t i = 0; i < count; i += together) {
    const size_t some = smaller(together, count - i);
    for (uint64_t e = 0; e < elements; e += room) {
      const uint64_t taken = smaller(room, elements - e);
      pack(column, rows + i, some, first + e, taken, column.converts() ? staging : out);
      if (column.converts()) kernels().convert(column.from, column.to, staging, some * taken, out);
      out += some * taken * column.out_item_bytes();
    }
  }
}

// A composite source's rows, as runs that begin at leaf row `first` of the batch.
void gather_runs(const Column& column, const Location* runs, size_t count, uint64_t first,
                 char* out) {
  // Each row or run is then known by its offset in bytes.
  Column flat = column;
  flat.row_stride = 1;
  uint64_t offsets[kRowChunk];
  size_t pending = 0;
  out += first * column.out_row_bytes();
  const auto flush = [&](uint64_t rows_each) {
    if (pending != 0) gather_rows(flat, offsets, pending, 0, rows_each * column.row_elements, out);
    out += pending * rows_each * column.out_row_bytes();
    pending = 0;
  };
  for (const Location* run = runs; run < runs + count; ++run) {
    const ColumnSegment& segment = column.segments[run->leaf];
    if (!segment.present) {
      flush(1);
      out += run->run * column.out_row_bytes();
    } else if (run->run > 1 && column.rank == 0 &&
               segment.row_stride == int64_t(column.row_bytes())) {
      flush(1);
      offsets[pending++] = uint64_t(segment.offset_of(run->row, run->within));
      flush(run->run);
    } else {
      for (uint64_t r = 0; r < run->run; ++r) {
        offsets[pending++] = uint64_t(segment.offset_of(run->row + r, run->within));
        if (pending == kRowChunk) flush(1);
      }
    }
  }
  flush(1);
}

void gather_composite(const Column* columns, size_t count, const Selection& selection,
                      const RowMap& map, uint64_t row_bytes, void* const* outputs) {
  const auto extent_of = [&](size_t) { return Extent{selection.count * map.fanout, 1, row_bytes}; };
  spread(1, extent_of, [&](size_t, const Piece& piece) {
    Location runs[kRowChunk];
    size_t pending = 0;
    uint64_t first = 0;
    const auto flush = [&] {
      for (size_t f = 0; f < count; ++f) {
        if (columns[f].row_bytes() == 0) continue;
        gather_runs(columns[f], runs, pending, first, static_cast<char*>(outputs[f]));
      }
      pending = 0;
    };
    for_runs(selection, map, piece.first_row, piece.first_row + piece.rows,
             [&](uint64_t i, const Location& location) {
               if (pending == 0) first = i;
               runs[pending++] = location;
               if (pending == kRowChunk) flush();
             });
    flush();
  });
}

}  // namespace

void gather(const Column* columns, size_t count, const Selection& selection, const RowMap& map,
            void* const* outputs) {
  const auto gather_piece = [&](const Column& column, const uint64_t* rows, size_t listed,
                                uint64_t i, const Piece& piece, void* output) {
    const uint64_t written = i * column.row_elements + piece.first_element;
    gather_rows(column, rows, listed, piece.first_element, piece.elements,
                static_cast<char*>(output) + written * column.out_item_bytes());
  };

  uint64_t row_bytes = 0;
  for (size_t f = 0; f < count; ++f) row_bytes += columns[f].out_row_bytes();
  if (map.nodes != nullptr) {
    return gather_composite(columns, count, selection, map, row_bytes, outputs);
  }
  if (!selection.consecutive() && row_bytes <= kTaskBytes) {
    // Short rows: all columns go together, so that each row number is computed once.
    const auto extent_of = [&](size_t) { return Extent{selection.count, 1, row_bytes}; };
    return spread(1, extent_of, [&](size_t, const Piece& piece) {
      for_row_chunks(selection, piece.first_row, piece.first_row + piece.rows,
                     [&](uint64_t i, const uint64_t* rows, size_t listed) {
                       for (size_t f = 0; f < count; ++f) {
                         const Piece whole{i, listed, 0, columns[f].row_elements};
                         if (columns[f].row_bytes() == 0) continue;
                         gather_piece(columns[f], rows, listed, i, whole, outputs[f]);
                       }
                     });
    });
  }

  const auto one_run = [&](size_t f) { return selection.consecutive() && columns[f].dense(); };
  const auto extent_of = [&](size_t f) -> Extent {
    const Column& column = columns[f];
    if (one_run(f)) return {1, selection.count * column.row_elements, column.out_item_bytes()};
    return {selection.count, column.row_elements, column.out_item_bytes()};
  };
  spread(count, extent_of, [&](size_t f, const Piece& piece) {
    for_row_chunks(selection, piece.first_row, piece.first_row + piece.rows,
                   [&](uint64_t i, const uint64_t* rows, size_t listed) {
                     gather_piece(columns[f], rows, listed, i, piece, outputs[f]);
                   });
  });
}

}  // namespace samefeed::cpu

#include "cpu/ragged.h"

#include "cpu/gather.h"
#include "cpu/isa.h"
#include "cpu/spread.h"

namespace samefeed::cpu {
namespace {

constexpr uint64_t kRowsAhead = 4;
// Past this much of a row, the hardware's prefetcher has caught on.
constexpr uint64_t kPrefetchBytes = 8 * kCacheLine;

// `word` holds an element in its low bytes.
void repeat(char* out, uint64_t count, uint64_t word, unsigned bytes) {
  if (word == 0) return void(memset(out, 0, count * bytes));
  visit_width(bytes, [&](auto format) {
    const auto bits = typename decltype(format)::Bits(word);
    for (uint64_t e = 0; e < count; ++e) memcpy(out + e * sizeof bits, &bits, sizeof bits);
  });
}

void convert_counts(const uint64_t* counts, size_t size, DType to, void* out) {
  if (to == DType::kInt64) return void(memcpy(out, counts, size * sizeof *counts));
  kernels().convert(DType::kInt64, to, counts, size, out);
}

template <class CountOf>
void write_counts(uint64_t size, DType to, char* out, CountOf&& count_of) {
  uint64_t counts[kRowChunk];
  for (uint64_t done = 0; done < size; done += kRowChunk) {
    const size_t some = smaller<uint64_t>(kRowChunk, size - done);
    for (size_t i = 0; i < some; ++i) counts[i] = count_of(done + i);
    convert_counts(counts, some, to, out + done * item_size(to));
  }
}

void prefetch_items(const Column& items, const Span& span) {
  const char* const from = items.data + items.segments[span.piece].offset_of(span.first, 0);
  const uint64_t bytes = smaller(span.length * items.row_bytes(), kPrefetchBytes);
  for (uint64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(from + at);
}

void copy_items(const Column& items, const Span& span, uint64_t length, void* out) {
  const ColumnSegment& segment = items.segments[span.piece];
  const char* const from = items.data + segment.offset_of(span.first, 0);
  if (items.rank == 0 && items.swap_bytes == 0 &&
      segment.row_stride == int64_t(items.row_bytes())) {
    if (!items.converts()) return void(memcpy(out, from, length * items.row_bytes()));
    return kernels().convert(items.from, items.to, from, length * items.row_elements, out);
  }
  Column strided = items;
  strided.data = from;
  strided.row_stride = segment.row_stride;
  Selection all{};
  all.count = length;
  gather(&strided, 1, all, RowMap{nullptr, 1}, &out);
}

}  // namespace

void gather_ragged(const RaggedField& field, const Span* spans, uint64_t count, char* out,
                   size_t slice_bytes, const std::function<void()>& between) {
  const Column& items = field.items;
  if (field.part == RaggedPart::kOffsets) {
    return write_counts(count + 1, items.to, out, [&](uint64_t i) { return field.bounds[i]; });
  }
  if (field.part == RaggedPart::kLengths) {
    return write_counts(count, items.to, out,
                        [&](uint64_t i) { return field.place(i, spans[i].length).length; });
  }
  const bool values = field.part == RaggedPart::kValues;
  const unsigned bytes = items.out_item_bytes();
  const uint64_t elements = items.row_elements, item_bytes = items.out_row_bytes();
  const uint64_t total = field.layout == RaggedLayout::kPack ? field.bounds[count]  //
                                                             : count * field.width;
  if (total * item_bytes == 0) return;
  const uint64_t unit = 1;
  uint64_t one = 0;
  if (field.part == RaggedPart::kMask) convert_counts(&unit, 1, items.to, &one);

  const auto write_rows = [&](uint64_t begin, uint64_t end) {
    for (uint64_t i = begin, fetched = i; i < end; ++i) {
      while (values && fetched < smaller(i + kRowsAhead, end)) {
        prefetch_items(items, spans[fetched++]);
      }
      if (values && !items.segments[spans[i].piece].present) continue;
      const auto [start, width, lead, length] = field.place(i, spans[i].length);
      char* const row = out + start * item_bytes;
      char* const own = row + lead * item_bytes;
      if (lead != 0) repeat(row, lead * elements, field.padding, bytes);
      if (values) {
        if (length != 0) copy_items(items, spans[i], length, own);
      } else if (field.part == RaggedPart::kMask) {
        repeat(own, length, one, bytes);
      } else {
        write_counts(length, items.to, own, [](uint64_t position) { return position; });
      }
      repeat(own + length * item_bytes, (width - lead - length) * elements, field.padding, bytes);
    }
  };
  const uint64_t row_bytes = ceil_div(total * item_bytes, count);  // on average
  const uint64_t max_rows = larger<uint64_t>(slice_bytes / row_bytes, 1);
  for (uint64_t first = 0; first < count; first += max_rows) {
    const auto extent_of = [&](size_t) {
      return Extent{smaller(max_rows, count - first), 1, row_bytes};
    };
    spread(1, extent_of, [&](size_t, const Piece& piece) {
      write_rows(first + piece.first_row, first + piece.first_row + piece.rows);
    });
    between();
  }
}

}  // namespace samefeed::cpu

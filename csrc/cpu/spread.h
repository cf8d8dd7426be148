// Cuts a batch's fields into tasks for the thread pool.
#pragma once

#include <algorithm>
#include <vector>

#include "core/order.h"
#include "cpu/float_mode.h"
#include "cpu/thread_pool.h"

namespace samefeed::cpu {

// A field's output, as rows of elements. Consecutive rows may be given as one long row.
struct Extent {
  uint64_t rows, row_elements, item_bytes;

  uint64_t bytes() const { return rows * row_elements * item_bytes; }
};

// A rectangle of an extent: some whole rows, or a part of one.
struct Piece {
  uint64_t first_row, rows, first_element, elements;
};

// Calls `work(field, piece)` for pieces that cover `extent_of(field)`, for every field.
template <class ExtentOf, class Work>
void spread(size_t fields, ExtentOf&& extent_of, Work&& work) {
  uint64_t bytes = 0;
  for (size_t f = 0; f < fields; ++f) bytes += extent_of(f).bytes();
  if (bytes < kParallelBytes || num_threads() == 1) {
    const DefaultFloatMode mode;
    for (size_t f = 0; f < fields; ++f) {
      const Extent extent = extent_of(f);
      if (extent.bytes() != 0) work(f, Piece{0, extent.rows, 0, extent.row_elements});
    }
    return;
  }

  struct Cut {
    size_t field;
    uint64_t end_task, rows, elements, pieces_in_row;
  };
  std::vector<Cut> cuts;
  uint64_t tasks = 0;
  for (size_t f = 0; f < fields; ++f) {
    const Extent extent = extent_of(f);
    if (extent.bytes() == 0) continue;
    const uint64_t budget = larger<uint64_t>(kTaskBytes / extent.item_bytes, 1);
    const uint64_t rows = larger<uint64_t>(budget / extent.row_elements, 1);
    const uint64_t pieces_in_row = ceil_div(extent.row_elements, budget);
    tasks += ceil_div(extent.rows, rows) * pieces_in_row;
    cuts.push_back({f, tasks, rows, budget, pieces_in_row});
  }
  parallel_for(tasks, [&](size_t task) {
    const auto cut = std::partition_point(cuts.begin(), cuts.end(),
                                          [&](const Cut& c) { return c.end_task <= task; });
    const uint64_t index = task - (cut == cuts.begin() ? 0 : cut[-1].end_task);
    const Extent extent = extent_of(cut->field);
    const uint64_t row = index / cut->pieces_in_row * cut->rows;
    const uint64_t element = index % cut->pieces_in_row * cut->elements;
    work(cut->field, Piece{row, smaller(cut->rows, extent.rows - row), element,
                           smaller(cut->elements, extent.row_elements - element)});
  });
}

}  // namespace samefeed::cpu

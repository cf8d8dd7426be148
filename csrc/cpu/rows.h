// Row numbers of a selection, many at a time.
#pragma once

#include "cpu/isa.h"

namespace samefeed::cpu {

// Replaces each position by `order(position)`, a group's run at a time.
inline void apply_blocks(const BlockOrder& order, uint64_t* positions, size_t count) {
  uint64_t blocks[kRowChunk];
  for (size_t run; count > 0; positions += run, count -= run) {
    const BlockOrder::Group group = order.group_at(positions[0]);
    for (run = 0; run < count && positions[run] - group.first_position < group.mixer->size; ++run) {
      positions[run] -= group.first_position;
    }
    kernels().permute(*group.mixer, group.tweak, positions, run);
    for (size_t i = 0; i < run; ++i) {
      const BlockOrder::Place place = order.place(group, positions[i]);
      blocks[i] = place.slot;
      positions[i] = place.offset;
    }
    if (order.blocks.size != 0) kernels().permute(order.blocks, 0, blocks, run);
    for (size_t i = 0; i < run; ++i) positions[i] = order.row(blocks[i], positions[i]);
  }
}

// rows[i] = selection.row(first + i) for up to a chunk, with each permutation vectorised.
inline void list_rows(const Selection& selection, uint64_t first, size_t count, uint64_t* rows) {
  for (size_t i = 0; i < count; ++i) rows[i] = selection.position(first + i);
  if (selection.blocks.shape.rows != 0) apply_blocks(selection.blocks, rows, count);
  for (uint32_t s = 0; s < selection.stages; ++s) {
    const Stage& stage = selection.stage[s];
    if (stage.permutation.size != 0) kernels().permute(stage.permutation, 0, rows, count);
    if (stage.offset == 0 && stage.stride == 1) continue;
    for (size_t i = 0; i < count; ++i) rows[i] = stage.offset + stage.stride * rows[i];
  }
}

// Calls `use(i, rows, count)` over entries `begin` to `end` - 1 of the selection, in chunks.
template <class Use>
void for_row_chunks(const Selection& selection, uint64_t begin, uint64_t end, Use&& use) {
  uint64_t rows[kRowChunk];
  for (uint64_t i = begin; i < end; i += kRowChunk) {
    const size_t count = smaller<uint64_t>(kRowChunk, end - i);
    list_rows(selection, i, count, rows);
    use(i, rows, count);
  }
}

}  // namespace samefeed::cpu

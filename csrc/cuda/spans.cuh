// How a fill's output is cut up: into spans of the stream, and those into aligned 16-byte cells.
#pragma once

#include "cuda/runs.cuh"

namespace samefeed::cuda {

// Consecutive elements of the stream, and the cells that they land in. Sizes are those of the
// elements as made. So a field that `narrows` has cells of 8 bytes in memory, and one that is
// converted otherwise has cells that follow the stream, not the memory.
struct Span {
  char* out;
  uint64_t bytes;
  uint64_t vector;  // the stream's vector in which cell 0 begins
  unsigned phase;   // how far into it
  unsigned lead;    // bytes of cell 0 that lie before `out`

  SF_DEVICE Span(const Recipe& recipe, uint64_t first, uint64_t count, char* to) : out(to) {
    const unsigned item_bytes = item_size(recipe.made);
    const unsigned per_vector_log2 = item_bytes == 8 ? 1 : 4 - item_bytes / 2;
    const unsigned offset = unsigned(first) * item_bytes % kBlockBytes;
    const unsigned address = unsigned(reinterpret_cast<uintptr_t>(to));
    bytes = count * item_bytes;
    lead = recipe.made == recipe.stored          ? address % kBlockBytes
           : narrows(recipe) && address % 2 == 0 ? 2 * address % kBlockBytes
                                                 : offset;
    vector = (first >> per_vector_log2) - (offset < lead);
    phase = (offset - lead) % kBlockBytes;
  }

  SF_DEVICE uint64_t end() const { return lead + bytes; }

  // The vector in which the first whole cell begins.
  SF_DEVICE uint64_t front() const { return vector + (lead != 0); }

  // Edges are the cells that the fast path leaves: a partial first one, a partial last one, and
  // any that straddle two runs. False if the span lacks this one.
  SF_DEVICE bool find_edge(uint64_t edge, uint64_t& cell) const {
    if (edge == 0) return cell = 0, lead != 0;
    if (edge == 1) return cell = end() / kBlockBytes, cell != 0 || lead == 0;
    cell = (front() / kRunVectors + edge - 1) * kRunVectors - 1 - vector;
    return phase != 0 && cell < end() / kBlockBytes;
  }
};

// A field's rows are one span if they are consecutive, else a span each.
struct Spans {
  bool single;
  bool whole;  // there are several, and each of their cells is one vector of the stream
  uint64_t count, elements, cells_each;

  SF_INLINE Spans(const FillField& field, const Extent& extent, const char* out) {
    const uint64_t rows = field.batched ? extent.count : 1;
    single = !field.batched || extent.consecutive;
    count = single ? 1 : rows;
    elements = (single ? rows : 1) * field.row_elements;
    const uint64_t bytes = elements * item_size(field.recipe.made);
    cells_each = bytes == 0 ? 0 : ceil_div(bytes + kBlockBytes - 1, kBlockBytes);
    const uint64_t address = reinterpret_cast<uintptr_t>(out) << narrows(field.recipe);
    whole = !single && (bytes | address) % kBlockBytes == 0;
  }

  // At most.
  SF_INLINE uint64_t runs_each() const { return cells_each / kRunVectors + 2; }
  SF_INLINE uint64_t edges_each() const { return whole ? 0 : runs_each() + 1; }

  // On the fast path the first blocks take the edges, so that the others keep nothing alive for
  // them. Those form a team for each run, of a multiple of `team_step()` threads.
  SF_INLINE uint64_t edge_blocks() const { return ceil_div(count * edges_each(), kThreads); }
  SF_INLINE unsigned team_step() const { return whole ? kRunStep : kWarp; }
  SF_INLINE uint64_t fast_blocks() const {
    return edge_blocks() + ceil_div(count * runs_each() * team_step(), kThreads);
  }

  static SF_DEVICE uint64_t first_row(const FillField& field, const Extent& extent) {
    return field.batched ? extent.first : extent.step;
  }

  SF_DEVICE Span at(const Batch<FillField>& batch, unsigned f, const Extent& extent,
                    uint64_t i) const {
    const FillField& field = batch.fields[f];
    const uint64_t row = single ? first_row(field, extent) : batch.row(i);
    return Span(field.recipe, row * field.row_elements, elements,
                batch.outputs[f] + i * elements * item_size(field.recipe.stored));
  }
};

}  // namespace samefeed::cuda

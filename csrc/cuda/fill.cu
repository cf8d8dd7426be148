// The fill kernel. Output memory is cut into aligned 16-byte cells, one to a thread at a time.
#include "core/convert.h"
#include "cuda/spans.cuh"
#include "cuda/tables.cuh"

namespace samefeed::cuda {

struct FillArguments {
  Key key;
  Batch<FillField> batch;
};

namespace {

// The general case: a cell at an edge, or of a field that the fast path does not serve.
SF_DEVICE void fill_cell(const Key& key, const Recipe& recipe, const Span& span, uint64_t cell) {
  const uint64_t start = cell * kBlockBytes;
  if (start >= span.end()) return;
  Vector vector = {};
  SF_NO_UNROLL
  for (unsigned i = 0; i < (span.phase ? 2 : 1); ++i) {  // a loop, for one copy of the samplers
    const Vector made = any_vector(key, recipe, span.vector + cell + i);
    vector = i == 0 ? made : straddle<1>(vector, made, span.phase);
  }

  const unsigned begin = cell == 0 ? span.lead : 0;
  const unsigned end = unsigned(smaller<uint64_t>(span.end() - start, kBlockBytes));
  if (recipe.made != recipe.stored) {
    const unsigned made_bytes = item_size(recipe.made), stored_bytes = item_size(recipe.stored);
    char* to = span.out + (start + begin - span.lead) / made_bytes * stored_bytes;
    SF_NO_UNROLL
    for (unsigned byte = begin; byte < end; byte += made_bytes, to += stored_bytes) {
      const uint64_t element = bytes_from(vector, byte);
      store_element(to, recipe.converted(element), stored_bytes);
    }
  } else if (end - begin == kBlockBytes) {
    *reinterpret_cast<Vector*>(span.out + (start - span.lead)) = vector;
  } else {
    SF_NO_UNROLL
    for (unsigned byte = begin; byte < end; ++byte) {
      span.out[start + byte - span.lead] = char(bytes_from(vector, byte));
    }
  }
}

// Cell `t` of all the spans of a field, or only of their `edges`. False if they have no more.
SF_DEVICE bool fill_any(const Key& key, const Batch<FillField>& batch, unsigned f, uint64_t t,
                        bool edges) {
  const Extent extent = batch.extent();
  const Spans spans(batch.fields[f], extent, batch.outputs[f]);
  const uint64_t each = edges ? spans.edges_each() : spans.cells_each;
  if (t >= spans.count * each) return false;
  const uint64_t i = spans.single ? 0 : t / each;
  const Span span = spans.at(batch, f, extent, i);
  uint64_t cell = t - i * each;
  if (!edges || span.find_edge(cell, cell)) fill_cell(key, batch.fields[f].recipe, span, cell);
  return true;
}

// Element `t` of a field that has a table. A thread takes one and not a cell of them, so that their
// loads overlap, and so that the cells' code keeps its registers.
SF_DEVICE void fill_from_table(const Key& key, const Batch<FillField>& batch, unsigned f,
                               uint64_t t) {
  const FillField& field = batch.fields[f];
  const Extent extent = batch.extent();
  uint64_t row = Spans::first_row(field, extent), offset = t;
  if (field.batched && !extent.consecutive) {
    const uint64_t i = t / field.row_elements;
    offset = t - i * field.row_elements;
    row = batch.row(i);
  }
  const uint64_t made = table_element(key, field.recipe, row * field.row_elements + offset);
  const unsigned bytes = item_size(field.recipe.stored);
  store_element(batch.outputs[f] + t * bytes, field.recipe.converted(made), bytes);
}

// Whether the fast path serves a field, given enough blocks.
SF_INLINE bool can_be_fast(const Recipe& recipe, const char* out) {
  return has_loop(recipe) &&
         (reinterpret_cast<uintptr_t>(out) & (item_size(recipe.stored) - 1)) == 0;
}

// A thread's place among those that work on the same thing.
struct Team {
  unsigned lane, size;

  // Becomes the thread's own of at least `parts` smaller teams, each a multiple of `step` threads,
  // and returns that one's number.
  SF_DEVICE unsigned split(unsigned parts, unsigned step) {
    if (parts <= 1) return 0;
    size = size / parts & (0 - step);
    const unsigned part = lane / size;
    lane -= part * size;
    return part;
  }
};

// The fast path: every cell but the edges. Each span gets a team, and so does each run of a span. A
// thread ends with its one run, since a loop around the hot ones would make them load their keys
// anew.
SF_DEVICE void fill_interior(const Key& key, const Batch<FillField>& batch, unsigned f, Team team) {
  const Recipe& recipe = batch.fields[f].recipe;
  const Extent extent = batch.extent();
  const Spans spans(batch.fields[f], extent, batch.outputs[f]);
  const unsigned i = team.split(unsigned(spans.count), spans.team_step());
  if (i >= spans.count) return;

  const Span span = spans.at(batch, f, extent, i);
  if (span.end() / kBlockBytes <= (span.lead != 0)) return;
  const uint64_t front = span.front(), back = span.vector + span.end() / kBlockBytes - 1;
  const unsigned runs = unsigned(back / kRunVectors - front / kRunVectors) + 1;
  const uint64_t run = front / kRunVectors + team.split(runs, spans.team_step());
  const uint64_t start = larger(front, run * kRunVectors), base = start / kRunStep * kRunStep;
  if (start > back) return;

  // Out of phase, each warp's last lane makes the same vector as the next warp's first, and the
  // run's last cell is an edge.
  const bool shifted = span.phase != 0;
  const unsigned place = shifted ? team.lane - team.lane / kWarp : team.lane;
  const unsigned step = shifted ? team.size - team.size / kWarp : team.size;
  const uint32_t first = start % kRunStep + place;
  const uint32_t end = uint32_t(smaller(back + 1, (run + 1) * kRunVectors - shifted) - base);
  if (first >= end + (shifted ? lane_in_warp() : 0)) return;
  const int64_t offset = int64_t((base - span.vector) * kBlockBytes - span.lead) >> narrows(recipe);
  fill_run(key, recipe, {span.out + offset, base, first, end, step, span.phase});
}

Demand demand_of(const FillField& field, const Extent& extent, const char* out) {
  const Spans spans(field, extent, out);
  if (field.recipe.kind == RecipeKind::kTable)
    return ceil_div(spans.count * spans.elements, kThreads);
  const uint64_t turns = ceil_div(spans.count * spans.cells_each, kThreads);
  if (turns == 0 || !can_be_fast(field.recipe, out)) return turns;
  // Shuffled rows get the blocks for their teams, unless some of the threads would have no cell.
  const uint64_t busy = spans.edge_blocks() + turns;
  return {busy,
          spans.fast_blocks() <= smaller(busy, kMaxBlocks) ? unsigned(spans.fast_blocks()) : 0};
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    samefeed_fill(const __grid_constant__ FillArguments arguments) {
  const Key& key = arguments.key;
  const Share share = arguments.batch.share();
  const FillField& field = arguments.batch.fields[share.field];
  const Recipe& recipe = field.recipe;
  const Extent extent = arguments.batch.extent();
  char* const out = arguments.batch.outputs[share.field];
  const unsigned thread = share.block * kThreads + threadIdx.x, threads = share.blocks * kThreads;

  const Spans spans(field, extent, out);
  if (recipe.kind == RecipeKind::kTable) {
    SF_NO_UNROLL
    for (uint64_t t = thread; t < spans.count * spans.elements; t += threads) {
      fill_from_table(key, arguments.batch, opaque(share.field), t);
    }
    return;
  }

  const bool fast = can_be_fast(recipe, out) && spans.fast_blocks() <= share.blocks;
  if (fast && share.block >= spans.edge_blocks()) {
    const unsigned taken = unsigned(spans.edge_blocks()) * kThreads;
    return fill_interior(key, arguments.batch, share.field, {thread - taken, threads - taken});
  }

  uint64_t t = thread;
  SF_NO_UNROLL
  while (fill_any(key, arguments.batch, opaque(share.field), t, fast)) t += threads;
}

void launch_fill(const Key& key, const FillField* fields, size_t count, const Position& position,
                 void* const* outputs, Queue queue) {
  FillArguments arguments;
  arguments.key = key;
  arguments.batch.position = position;
  launch_fields(samefeed_fill, arguments, fields, count, outputs, queue,
                [&](const FillField& field, const char* out) {
                  return demand_of(field, Extent(position.selection), out);
                });
}

void load_fill() { load(samefeed_fill); }

}  // namespace samefeed::cuda

// The fill kernel. Output memory is cut into aligned 16-byte cells, one to a thread at a time.
#include "core/convert.h"
#include "cuda/vectors.cuh"

namespace samefeed::cuda {

struct FillArguments {
  Key key;
  Batch<FillField> batch;
};

namespace {

// Consecutive elements of the stream, and the cells that they land in. Sizes are those of the
// elements as made; a field that is converted has cells that follow the stream, not the memory.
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
    bytes = count * item_bytes;
    lead = recipe.made == recipe.stored ? reinterpret_cast<uintptr_t>(to) % kBlockBytes : offset;
    vector = (first >> per_vector_log2) - (offset < lead);
    phase = (offset - lead) % kBlockBytes;
  }

  SF_DEVICE uint64_t end() const { return lead + bytes; }
};

// Sixteen bytes from `phase` (1 to 15) of the two vectors.
SF_DEVICE Vector straddle(const Vector& front, const Vector& back, unsigned phase) {
  const bool late = phase >= 8;
  const uint64_t a = late ? front.high() : front.low();
  const uint64_t b = late ? back.low() : front.high();
  const uint64_t c = late ? back.high() : back.low();
  const unsigned bits = 8 * (phase & 7);
  if (bits == 0) return vector_of(a, b);
  return vector_of(a >> bits | b << (64 - bits), b >> bits | c << (64 - bits));
}

// The general case: a cell at an edge, out of phase with the stream, or converted.
SF_DEVICE void fill_cell(const Key& key, const Recipe& recipe, const Span& span, uint64_t cell) {
  const uint64_t start = cell * kBlockBytes;
  if (start >= span.end()) return;
  Vector vector = {};
  SF_NO_UNROLL
  for (unsigned i = 0; i < (span.phase ? 2 : 1); ++i) {  // a loop, for one copy of the samplers
    const Vector made = any_vector(key, recipe, span.vector + cell + i);
    vector = i == 0 ? made : straddle(vector, made, span.phase);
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

// The usual case: every whole cell of a span that is in phase.
SF_DEVICE void fill_interior(const Key& key, const Recipe& recipe, const Span& span,
                             unsigned thread, unsigned threads) {
  const unsigned skipped = span.lead != 0;
  const uint64_t whole = span.end() / kBlockBytes;
  if (whole <= skipped) return;
  auto* out = reinterpret_cast<Vector*>(span.out + (skipped * kBlockBytes - span.lead));
  const auto store = [&](auto make) SF_LAMBDA {
    store_vectors(out, span.vector + skipped, whole - skipped, thread, threads, make);
  };
  if (recipe.kind == Kind::kScalar) {
    const Vector constant = vector_of(recipe.scalar, recipe.scalar);
    return store([&](uint64_t) SF_LAMBDA { return constant; });
  }
  const uint64_t id = recipe.id;
  visit_sampler(recipe, [&](auto sampler, auto format) SF_LAMBDA {
    store([&](uint64_t index) SF_LAMBDA { return sample_vector(key, id, sampler, format, index); });
  });
}

// A field's rows are one span if they are consecutive, else a span each.
struct Spans {
  bool single;
  uint64_t count, elements, cells_each;

  SF_INLINE Spans(const FillField& field, const Extent& extent) {
    const uint64_t rows = field.batched ? extent.count : 1;
    single = !field.batched || extent.consecutive;
    count = single ? 1 : rows;
    elements = (single ? rows : 1) * field.row_elements;
    const uint64_t bytes = elements * item_size(field.recipe.made);
    cells_each = bytes == 0 ? 0 : ceil_div(bytes + kBlockBytes - 1, kBlockBytes);
  }

  SF_DEVICE Span joined(const FillField& field, const Extent& extent, char* out) const {
    const uint64_t first_row = field.batched ? extent.first : extent.step;
    return Span(field.recipe, first_row * field.row_elements, elements, out);
  }
};

// Cell `t` of all the spans of a field.
SF_DEVICE void fill_any(const Key& key, const Batch<FillField>& batch, unsigned f, uint64_t t) {
  const FillField& field = batch.fields[f];
  const Extent extent = batch.extent();
  const Spans spans(field, extent);
  Span span = spans.joined(field, extent, batch.outputs[f]);
  if (!spans.single) {
    const uint64_t i = t / spans.cells_each;
    t -= i * spans.cells_each;
    span = Span(field.recipe, batch.row(i) * field.row_elements, spans.elements,
                span.out + i * spans.elements * item_size(field.recipe.stored));
  }
  fill_cell(key, field.recipe, span, t);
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

  const Spans spans(field, extent);
  const Span whole = spans.joined(field, extent, out);
  const bool in_phase = spans.single && whole.phase == 0 && recipe.made == recipe.stored &&
                        (recipe.samples() || recipe.kind == Kind::kScalar);
  // The edges have the first block to themselves, so the others keep nothing alive for them.
  if (in_phase && share.block != 0) {
    return fill_interior(key, recipe, whole, thread - kThreads, threads - kThreads);
  }

  uint64_t begin = thread, end = spans.count * spans.cells_each;
  if (in_phase) {  // thread 0 takes a partial first cell, and thread 1 a partial last one
    begin = thread == 0 ? 0 : whole.end() / kBlockBytes;
    end = begin + 1;
    if (thread > 1 || (thread == 0) != (begin == 0 && whole.lead != 0)) return;
  }
  SF_NO_UNROLL
  for (uint64_t t = begin; t < end; t += threads)
    fill_any(key, arguments.batch, opaque(share.field), t);
}

void launch_fill(const Key& key, const FillField* fields, size_t count, const Position& position,
                 void* const* outputs, Queue queue) {
  FillArguments arguments;
  arguments.key = key;
  arguments.batch.position = position;
  launch_fields(samefeed_fill, arguments, fields, count, outputs, queue,
                [&](const FillField& field, const char*) {
                  const Spans spans(field, Extent(position.selection));
                  const uint64_t cells = spans.count * spans.cells_each;
                  return cells == 0 ? 0 : 1 + ceil_div(cells, kThreads);  // one for the edges
                });
}

}  // namespace samefeed::cuda

// The fill kernel's hot loops: for each sampler and format, with one store a turn.
#pragma once

#include "cuda/shortcuts.cuh"
#include "cuda/warp.cuh"

namespace samefeed::cuda {

// A thread's vectors of one run: `base` + `first`, and on by `step` while below `base` + `end`. Its
// cells begin `phase` bytes into them. Vector `base` would have its cell at `out`.
struct Run {
  char* out;
  uint64_t base;
  uint32_t first, end, step, phase;
};

// The one conversion that has loops of its own: float32 to a 16-bit float.
SF_INLINE bool narrows(const Recipe& recipe) {
  return recipe.made == DType::kFloat32 &&
         (recipe.stored == DType::kFloat16 || recipe.stored == DType::kBFloat16);
}

SF_INLINE bool has_loop(const Recipe& recipe) {
  switch (recipe.kind) {
    case RecipeKind::kSampled:
      if (recipe.made == recipe.stored) return true;
      return narrows(recipe) &&  // by the samplers that `narrow_run` has
             (recipe.sampler == SamplerKind::kUniform || recipe.sampler == SamplerKind::kNormal);
    case RecipeKind::kScalar:
      return true;
    case RecipeKind::kPrefix:
    case RecipeKind::kPattern:
    case RecipeKind::kTable:
      return false;
  }
  __builtin_unreachable();
}

// `make(at, first)` gives what is stored of vector `at`, some multiple of `kRunStep` after `first`.
// `kItemBytes` is the size of an element as stored.
//
// In phase, only the inner loop turns. Out of phase only the outer one does, and a cell ends in the
// next lane's vector: so a warp makes 32 vectors, and stores 31 cells. Two loops side by side would
// need two copies of each sampler, and take twice as long to compile.
template <unsigned kItemBytes, class Make>
SF_DEVICE void store_run(const Run& run, Make&& make) {
  using Cell = decltype(make(0, 0));
  Cell* const out = reinterpret_cast<Cell*>(run.out);
  const unsigned lane = lane_in_warp();
  const uint32_t end_in_phase = opaque(run.phase == 0 ? run.end : 0);
  uint32_t at = run.first;
  SF_NO_UNROLL
  do {
    const uint32_t first = at;
    Cell front, back = {};
    SF_NO_UNROLL
    do {
      front = make(at, first);
      if (run.phase == 0) out[at] = front;
      at += run.step;
    } while (at < end_in_phase);
    if (end_in_phase != 0) return;

    converge();
    SF_UNROLL
    for (unsigned w = 0; 4 * w < sizeof(Cell) - kItemBytes; ++w) {
      back.word[w] = from_lane(front.word[w], lane + 1);
    }
    const Cell cell = straddle<kItemBytes>(front, back, run.phase * sizeof(Cell) / kBlockBytes);
    if (first < run.end && lane != kWarp - 1) out[first] = cell;
  } while (at < run.end + lane);
}

// `finish` gives what is stored of a vector.
template <class Sampler, class Format, class Finish>
SF_DEVICE void sample_run(const Key& key, uint64_t id, const Sampler& sampler, Format format,
                          const Run& run, Finish&& finish) {
  constexpr unsigned kItemBytes = sizeof(finish(Vector{})) / Draws<Sampler, Format>::kElements;
  with_shortcut(sampler, format, [&](auto quick) SF_LAMBDA {
    store_run<kItemBytes>(run, [&](uint32_t at, uint32_t first) SF_LAMBDA {
      const Draws<Sampler, Format> draws(key, id, run.base, at, first);
      return finish(sample_vector(quick, format, draws.blocks));
    });
  });
}

template <class Stored>
SF_DEVICE void narrow_run(const Key& key, const Recipe& recipe, Stored stored, const Run& run) {
  const auto sample = [&](auto sampler) SF_LAMBDA {
    sample_run(key, recipe.id, sampler, Native<float>{}, run, [&](const Vector& made) SF_LAMBDA {
      return HalfVector{{narrow_word(stored, made.word[0], made.word[1]),
                         narrow_word(stored, made.word[2], made.word[3])}};
    });
  };
  if (recipe.sampler == SamplerKind::kNormal) return sample(Normal<uint32_t, float>{recipe.floats});
  sample(Uniform<uint32_t, float>{recipe.floats});
}

// For a recipe that `has_loop`, and a run in which the thread, or out of phase its warp, has a
// cell.
SF_DEVICE void fill_run(const Key& key, const Recipe& recipe, const Run& run) {
  if (recipe.kind == RecipeKind::kScalar) {
    const Vector constant = vector_of(recipe.scalar, recipe.scalar);
    return store_run<1>(run, [&](uint32_t, uint32_t) SF_LAMBDA { return constant; });
  }
  if (recipe.made != recipe.stored) {
    if (recipe.stored == DType::kFloat16) return narrow_run(key, recipe, Float16{}, run);
    return narrow_run(key, recipe, BFloat16{}, run);
  }
  visit_sampler(recipe, [&](auto sampler, auto format) SF_LAMBDA {
    sample_run(key, recipe.id, sampler, format, run,
               [](const Vector& made) SF_LAMBDA { return made; });
  });
}

}  // namespace samefeed::cuda

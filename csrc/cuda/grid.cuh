// One launch for many fields: each gets a run of the grid's blocks, in proportion to its size.
#pragma once

#include "cuda/errors.h"
#include "cuda/launch.h"

#define SF_DEVICE __device__ __forceinline__

namespace samefeed::cuda {

constexpr unsigned kThreads = 256, kWarp = 32, kWarps = kThreads / kWarp;
// As many as fit in a kernel's arguments.
template <class Field>
inline constexpr unsigned kFieldsInLaunch = 32;
// Leaves a thread 64 registers, and is all the threads that a multiprocessor of sm_75 holds.
constexpr unsigned kResidentBlocks = 4;

// The blocks for a field that has work for `turns` of them. A block's set-up costs as much as a
// few turns, so once the device is full, blocks loop. A large field still gets several waves of
// blocks, so that multiprocessors that finish early take over from the rest.
inline unsigned blocks_for(uint64_t turns, int multiprocessors) {
  constexpr uint64_t kMinTurns = 16, kMaxWaves = 8;
  const uint64_t wave = uint64_t(multiprocessors) * kResidentBlocks;
  const uint64_t waves = smaller(larger<uint64_t>(turns / (wave * kMinTurns), 1), kMaxWaves);
  return unsigned(smaller(turns, waves * wave));
}

// For one field, so that its threads can be numbered in 31 bits.
constexpr uint64_t kMaxBlocks = (1u << 31) / kThreads;

// How many blocks a field could keep busy, and how many it wants even on a full device.
struct Demand {
  uint64_t turns;
  unsigned least_blocks;

  Demand(uint64_t turns, unsigned least_blocks = 0) : turns(turns), least_blocks(least_blocks) {}
};

// A block's place among those of its field.
struct Share {
  unsigned field, block, blocks;
};

// As much of a selection as decides how the work is cut up.
struct Extent {
  uint64_t first, count, step;
  bool consecutive;

  SF_INLINE explicit Extent(const Selection& selection)
      : first(selection.first),
        count(selection.count),
        step(selection.step),
        consecutive(selection.consecutive()) {}
};

template <class Field>
struct Batch {
  Position position;
  unsigned end_block[kFieldsInLaunch<Field>];
  char* outputs[kFieldsInLaunch<Field>];
  Field fields[kFieldsInLaunch<Field>];

  // `read(selection)`. It is called in two places, so that each knows which memory it reads.
  template <class Read>
  SF_DEVICE auto with_selection(Read&& read) const {
    if (position.on_device == nullptr) return read(position.selection);
    return read(*position.on_device);
  }

  SF_DEVICE Extent extent() const {
    return with_selection([](const Selection& selection) SF_LAMBDA { return Extent(selection); });
  }

  SF_DEVICE uint64_t row(uint64_t i) const {
    return with_selection([&](const Selection& selection) SF_LAMBDA { return selection.row(i); });
  }

  SF_DEVICE Share share() const {
    unsigned field = 0, first = 0;
    SF_NO_UNROLL
    while (blockIdx.x >= end_block[field]) first = end_block[field++];
    return {field, blockIdx.x - first, end_block[field] - first};
  }
};

template <class Arguments>
void launch(void (*kernel)(Arguments), const Arguments& arguments, unsigned blocks,
            unsigned threads, Queue queue) {
  static_assert(sizeof(Arguments) <= 4096, "the limit before CUDA 12.1");
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.stream = queue.stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments), "launch a kernel");
}

// A failure is left for the launch to report.
template <class Arguments>
void load(void (*kernel)(Arguments)) {
  cudaFuncAttributes attributes;
  if (cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)) != cudaSuccess) {
    cudaGetLastError();
  }
}

// `demand_of(field, output)` gives a `Demand`.
template <class Arguments, class Field, class DemandOf>
void launch_fields(void (*kernel)(Arguments), Arguments& arguments, const Field* fields,
                   size_t count, void* const* outputs, Queue queue, DemandOf&& demand_of) {
  Batch<Field>& batch = arguments.batch;
  for (size_t first = 0; first < count; first += kFieldsInLaunch<Field>) {
    unsigned blocks = 0;
    for (size_t f = 0; f < smaller<size_t>(kFieldsInLaunch<Field>, count - first); ++f) {
      batch.fields[f] = fields[first + f];
      batch.outputs[f] = static_cast<char*>(outputs[first + f]);
      const Demand demand = demand_of(batch.fields[f], batch.outputs[f]);
      blocks += larger(blocks_for(demand.turns, queue.multiprocessors), demand.least_blocks);
      batch.end_block[f] = blocks;
    }
    if (blocks > 0) launch(kernel, arguments, blocks, kThreads, queue);
  }
}

// `value`, but new to the compiler. In a loop with many branches, it would otherwise prepare them
// all beforehand, and run out of registers.
SF_DEVICE unsigned opaque(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The low `bytes` of a word, at an address of any alignment.
SF_DEVICE void store_element(char* to, uint64_t word, unsigned bytes) {
  if (reinterpret_cast<uintptr_t>(to) & (bytes - 1)) {
    SF_NO_UNROLL
    for (unsigned i = 0; i < bytes; ++i) to[i] = char(word >> 8 * i);
    return;
  }
  visit_width(bytes, [&](auto format) SF_LAMBDA {
    using Bits = typename decltype(format)::Bits;
    *reinterpret_cast<Bits*>(to) = Bits(word);
  });
}

SF_DEVICE uint64_t load_element(const char* from, unsigned bytes) {
  if (reinterpret_cast<uintptr_t>(from) & (bytes - 1)) {
    uint64_t word = 0;
    SF_NO_UNROLL
    for (unsigned i = 0; i < bytes; ++i) word |= uint64_t(uint8_t(from[i])) << 8 * i;
    return word;
  }
  return visit_width(bytes, [&](auto format) SF_LAMBDA {
    return uint64_t(*reinterpret_cast<const typename decltype(format)::Bits*>(from));
  });
}

}  // namespace samefeed::cuda

// One launch for many fields: each gets a run of the grid's blocks, in proportion to its size.
#pragma once

#include "cuda/errors.h"
#include "cuda/launch.h"

#define SF_DEVICE __device__ __forceinline__

namespace samefeed::cuda {

constexpr unsigned kThreads = 256;
constexpr unsigned kMaxFields = 32;
// Several waves, so that the last one's idle multiprocessors cost little. Larger fields loop.
constexpr unsigned kBlocksPerMultiprocessor = 32;

// A block's place among those of its field.
struct Share {
  unsigned field, block, blocks;
};

template <class Field>
struct Batch {
  Position position;
  unsigned end_block[kMaxFields];
  char* outputs[kMaxFields];
  Field fields[kMaxFields];

  SF_DEVICE const Selection& selection() const {
    return position.on_device ? *position.on_device : position.selection;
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

// `blocks_for(field, output)` is how many blocks a field could keep busy.
template <class Arguments, class Field, class BlocksFor>
void launch_fields(void (*kernel)(Arguments), Arguments& arguments, const Field* fields,
                   size_t count, void* const* outputs, Queue queue, BlocksFor&& blocks_for) {
  const uint64_t most = uint64_t(queue.multiprocessors) * kBlocksPerMultiprocessor;
  Batch<Field>& batch = arguments.batch;
  for (size_t first = 0; first < count; first += kMaxFields) {
    unsigned blocks = 0;
    for (size_t f = 0; f < smaller<size_t>(kMaxFields, count - first); ++f) {
      batch.fields[f] = fields[first + f];
      batch.outputs[f] = static_cast<char*>(outputs[first + f]);
      blocks += unsigned(smaller(blocks_for(batch.fields[f], batch.outputs[f]), most));
      batch.end_block[f] = blocks;
    }
    if (blocks > 0) launch(kernel, arguments, blocks, kThreads, queue);
  }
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

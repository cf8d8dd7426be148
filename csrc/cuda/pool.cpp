#include "cuda/pool.h"

#include "cuda/errors.h"

namespace samefeed::cuda {

Pool::Allocation Pool::allocate(size_t wanted) {
  const size_t bytes = BlockCache::round_up(wanted);
  bool in_doubt = false;
  const auto cached = with_lock([&] {
    const auto block = cache_.take(bytes);
    in_doubt = block && block->stamp > settled_;
    return block;
  });
  return {cached ? own(cached->pointer, bytes) : allocate_fresh(bytes), in_doubt};
}

std::shared_ptr<void> Pool::allocate_fresh(size_t wanted) {
  const size_t bytes = BlockCache::round_up(wanted);
  const OutsideCapture allowed;
  const bool pinned = memory_ == Memory::kPinned;
  void* pointer = nullptr;
  const auto attempt = [&] {
    return pinned ? cudaMallocHost(&pointer, bytes) : cudaMalloc(&pointer, bytes);
  };
  cudaError_t error = attempt();
  if (error == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    free(with_lock([&] { return cache_.shrink_to(0); }));
    error = attempt();
  }
  if (error != cudaSuccess) {
    fail(error, "allocate " + std::to_string(bytes) + " bytes of " +
                    (pinned ? "pinned host memory" : "device memory"));
  }
  return own(pointer, bytes);
}

std::shared_ptr<void> Pool::own(void* pointer, size_t bytes) {
  return {pointer, [this, bytes](void* released) { release(released, bytes); }};
}

// Runs wherever the last owner lets go: in any thread, during a capture, or at exit.
void Pool::release(void* pointer, size_t bytes) noexcept {
  if (forked_after_start()) return;  // the memory is the parent's
  free(with_lock([&] { return cache_.give({pointer, bytes, ++releases_}); }));
}

// Both calls wait for the device, so a consumer that is still reading finishes first.
void Pool::free(const std::vector<CachedBlock>& blocks) noexcept {
  if (blocks.empty()) return;
  try {
    const Context::Current current(context_);
    const OutsideCapture allowed;
    for (const CachedBlock& block : blocks) {
      check(memory_ == Memory::kPinned ? cudaFreeHost(block.pointer) : cudaFree(block.pointer),
            "free memory");
    }
  } catch (const std::runtime_error&) {
    // CUDA has shut down or crashed, and has taken the memory with it.
  }
}

}  // namespace samefeed::cuda

// Device or pinned memory that is used again, since cudaMalloc and cudaFree stall the device.
#pragma once

#include <memory>
#include <mutex>

#include "cuda/context.h"
#include "memory/block_cache.h"

namespace samefeed::cuda {

// Must outlive its blocks.
class Pool {
 public:
  enum class Memory { kDevice, kPinned };

  struct Allocation {
    std::shared_ptr<void> memory;
    // Whether work queued by an earlier owner may still use it. See `settle`.
    bool in_doubt;
  };

  Pool(const Context& context, Memory memory, size_t cap)
      : context_(context), memory_(memory), cache_(cap) {}

  // The context must be current.
  Allocation allocate(size_t bytes);
  // Memory that has had no earlier owner.
  std::shared_ptr<void> allocate_fresh(size_t bytes);

  // `fence` orders later use after all queued work. That clears every block released before.
  template <class Fence>
  void settle(Fence&& fence) {
    const std::lock_guard fencing(fence_mutex_);
    const uint64_t released = with_lock([&] { return releases_; });
    fence();
    with_lock([&] { return settled_ = released; });
  }

  size_t idle_bytes() {
    return with_lock([&] { return cache_.bytes(); });
  }

 private:
  template <class Use>
  auto with_lock(Use&& use) -> decltype(use()) {
    const std::lock_guard lock(mutex_);
    return use();
  }

  std::shared_ptr<void> own(void* pointer, size_t bytes);
  void release(void* pointer, size_t bytes) noexcept;
  void free(const std::vector<CachedBlock>& blocks) noexcept;

  const Context& context_;
  const Memory memory_;
  std::mutex mutex_, fence_mutex_;
  BlockCache cache_;
  uint64_t releases_ = 0, settled_ = 0;
};

}  // namespace samefeed::cuda

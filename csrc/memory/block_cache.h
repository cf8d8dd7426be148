// Released blocks kept for reuse, up to a cap. The host pool and each device's have one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <optional>
#include <stdexcept>
#include <vector>

namespace samefeed {

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct CachedBlock {
  void* pointer;
  size_t bytes;
  uint64_t stamp;  // the owner's note of when it was released
};

// Not thread-safe; its owner locks.
class BlockCache {
 public:
  explicit BlockCache(size_t cap) : cap_(cap) {}

  // Eight sizes to each doubling, so batches of nearly equal size share blocks.
  static size_t round_up(size_t bytes) {
    size_t step = 256;
    while (step * 16 < bytes) step *= 2;
    return std::max((bytes + step - 1) / step, size_t(1)) * step;
  }

  // The block of this size that was released last, and so may still be in a cache.
  std::optional<CachedBlock> take(size_t bytes) {
    const auto found = std::find_if(blocks_.begin(), blocks_.end(),
                                    [&](const CachedBlock& block) { return block.bytes == bytes; });
    if (found == blocks_.end()) return std::nullopt;
    const CachedBlock block = *found;
    blocks_.erase(found);
    bytes_ -= bytes;
    return block;
  }

  // Returns the blocks that no longer fit, for the caller to free.
  std::vector<CachedBlock> give(const CachedBlock& block) {
    if (block.bytes > cap_) return {block};
    blocks_.push_front(block);
    bytes_ += block.bytes;
    return shrink_to(cap_);
  }

  std::vector<CachedBlock> shrink_to(size_t bytes) {
    std::vector<CachedBlock> evicted;
    while (bytes_ > bytes || blocks_.size() > kMaxBlocks) {
      evicted.push_back(blocks_.back());
      bytes_ -= blocks_.back().bytes;
      blocks_.pop_back();
    }
    return evicted;
  }

  void set_cap(size_t cap) { cap_ = cap; }
  size_t bytes() const { return bytes_; }

 private:
  static constexpr size_t kMaxBlocks = 1024;  // keeps `take` quick
  std::deque<CachedBlock> blocks_;
  size_t cap_, bytes_ = 0;
};

}  // namespace samefeed

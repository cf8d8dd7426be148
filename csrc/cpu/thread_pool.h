// Spreads large work over sleeping threads.
#pragma once

#include <cstddef>
#include <functional>

namespace samefeed::cpu {

// Below this much output, waking a thread costs more than it saves.
constexpr size_t kParallelBytes = 512 << 10;
// What one task writes: small enough to balance, large enough to hide taking it.
constexpr size_t kTaskBytes = 128 << 10;

// The caller counts as one.
void set_num_threads(unsigned count);
unsigned num_threads();

// Calls task(0) to task(count - 1), which must not throw, and returns when all have. The caller
// works too, and works alone while another caller has the pool.
void parallel_for(size_t count, const std::function<void(size_t)>& task);

}  // namespace samefeed::cpu

// The CUDA back end as the rest of the library sees it. This header needs no CUDA toolkit:
// no_cuda.cpp implements it in a build without one.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "core/column.h"
#include "core/cursor.h"
#include "core/recipe.h"

namespace samefeed::cuda {

using Stream = uintptr_t;  // a cudaStream_t

struct Properties {
  std::string name;
  int major, minor, multiprocessors;
  size_t memory;
};

struct Survey {
  int runtime_version, driver_version;  // 1000 * major + 10 * minor, or 0 for none
  std::vector<Properties> devices;
  std::string problem;  // why there are no devices, and the cure
};

// The batch to make. Under a graph, kernels read `on_device`; `selection` only sizes the launch.
struct Position {
  Selection selection;
  const Selection* on_device;
};

// What a captured graph reads. It must be kept until `graph_gone`.
struct Replay {
  std::shared_ptr<void> cursor;
  std::shared_ptr<std::atomic<bool>> graph_gone;
};

// Every method is thread-safe, leaves the caller's current device as it was, and throws
// std::runtime_error or OutOfMemory with the cause and the cure.
class Device {
 public:
  virtual size_t total_memory() const = 0;
  virtual size_t free_memory() = 0;

  // The stream on which the library's own buffers are written.
  virtual Stream stream() const = 0;
  // Pooled, aligned to 256 bytes, and ready for use on `stream()`.
  virtual std::shared_ptr<void> allocate(size_t bytes) = 0;
  // For memory that never leaves the library, whose user orders `stream()` after its last read.
  // That spares the device-wide wait of `allocate`, which another thread's capture would not
  // survive.
  virtual std::shared_ptr<void> allocate_staging(size_t bytes) = 0;
  // Pooled page-locked host memory.
  virtual std::shared_ptr<void> allocate_pinned(size_t bytes) = 0;

  // In any direction, on `stream()`. Returns when it is done.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void zero(void* to, size_t bytes, Stream stream) = 0;

  // These two block the host.
  virtual void wait(Stream stream) = 0;
  virtual void wait_all() = 0;
  // These two make one stream wait for work queued so far, on another stream or on all.
  virtual void order(Stream earlier, Stream later) = 0;
  virtual void order_after_all() = 0;

  // One launch for every 32 fields.
  virtual void fill(const Key& key, const FillField* fields, size_t count, const Position& position,
                    void* const* outputs, Stream stream) = 0;
  virtual void gather(const Column* columns, size_t count, const Position& position,
                      void* const* outputs, Stream stream) = 0;
  // Puts `cursor` on the device, and its advance into the graph that `stream` is capturing.
  virtual std::shared_ptr<Replay> record_advance(const Cursor& cursor, Stream stream) = 0;

 protected:
  ~Device() = default;
};

bool built();
// Never throws: what is wrong is in `problem`.
Survey survey();
// Starts CUDA on first use. The device lasts as long as the process.
Device& open(int index);
// The device that holds `pointer`.
int device_of(const void* pointer);

}  // namespace samefeed::cuda

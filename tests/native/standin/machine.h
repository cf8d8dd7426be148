// The stand-in's state, and the checks that every call passes through.
#pragma once

#include <cuda_runtime.h>

#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#define STANDIN_EXPORT extern "C" __attribute__((visibility("default")))
// Counts the call, and fails it if a test asked for that.
#define STANDIN_CALL_AS(name)                          \
  const std::lock_guard standin_lock(machine().mutex); \
  if (const cudaError_t planted = machine().enter(name)) return planted
#define STANDIN_CALL STANDIN_CALL_AS(__func__)

using Operation = std::function<void()>;

// Nothing runs until somebody waits for it, so a missing wait shows as wrong data.
struct StandinStream {
  int device;
  std::deque<Operation> queued;
  size_t done = 0, last_use = 0;
  StandinGraph* capture = nullptr;
  bool destroyed = false;

  size_t end() const { return done + queued.size(); }
  void run_until(size_t position);
};

struct StandinEvent {
  int device;
  std::vector<std::pair<StandinStream*, size_t>> marks;
};

struct StandinGraph {
  std::vector<Operation> nodes;
  std::vector<cudaUserObject_t> objects;
  bool broken = false;
  int references = 1;
};

struct Allocation {
  char* mapping;  // with a guard page at each end
  size_t mapped, bytes;
  int device;  // -1 for pinned host memory
};

struct Machine {
  static constexpr int kDevices = 2;

  std::recursive_mutex mutex;
  std::map<std::string, long> calls;
  std::map<std::string, long> settings = {
      {"driver", 13000}, {"devices", kDevices}, {"memory", long(8) << 30}};
  std::map<std::string, std::pair<cudaError_t, int>> failures;
  std::map<char*, Allocation> allocations;
  std::vector<StandinStream*> streams;
  size_t clock = 0;
  bool trapped = false;

  cudaError_t enter(const char* name);
  // The stream of that handle, or null if it is not a live one of the current device.
  StandinStream* find(cudaStream_t handle);
  cudaError_t enqueue(cudaStream_t handle, Operation operation);
  void drain(int device);
  // Fails, and breaks the captures, if any is under way that forbids this call.
  cudaError_t refuse_in_capture(bool even_if_relaxed);

  const Allocation* holder(const void* pointer) const;
  // Opens one device's memory for the length of `work`, then checks its canaries.
  void on_device(int device, const Operation& work);
};

Machine& machine();
extern thread_local int current_context;  // a device, or -1
inline int current_device() { return current_context < 0 ? 0 : current_context; }
[[noreturn]] void die(const char* why);

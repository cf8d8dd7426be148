// The stand-in's state, and the checks that every call passes through.
#pragma once

#include <cuda_runtime.h>

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#define STANDIN_EXPORT extern "C" __attribute__((visibility("default")))
// Counts the call, and fails it if a test asked for that.
#define STANDIN_CALL_AS(name)                          \
  const std::lock_guard standin_lock(machine().mutex); \
  if (const cudaError_t planted = machine().enter(name)) return planted
#define STANDIN_CALL STANDIN_CALL_AS(__func__)
#define STANDIN_TRY(call) \
  if (const cudaError_t error = (call)) return error

using Operation = std::function<void()>;
using Milliseconds = double;  // on a virtual clock, which only `standin_work` moves
using Nodes = std::set<size_t>;

// Calls `thread` for each `threadIdx` of a block, with the lanes of a warp in step at its shuffles.
void run_block(const Operation& thread);

// Thrown by an operation that does not end.
struct Hung {};

struct StandinGraph {
  struct Node {
    Operation operation;
    Nodes after;
    Milliseconds end;
  };

  std::vector<Node> nodes;
  std::vector<cudaUserObject_t> objects;
  int references = 1;

  // While it is captured.
  StandinStream* origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  bool broken = false;

  cudaError_t invalidate(cudaError_t why) { return broken = true, why; }
};

// Nothing runs until somebody waits for it, so a missing wait shows as wrong data.
struct StandinStream {
  int device;
  bool blocking = false, legacy = false;  // blocking: tied to the legacy stream
  std::deque<Operation> queued = {};
  size_t done = 0, last_use = 0;
  Milliseconds time = 0;  // at which all that is queued ends
  StandinGraph* capture = nullptr;
  Nodes tail = {};  // what its next node follows
  bool destroyed = false;

  size_t end() const { return done + queued.size(); }
  void run_until(size_t position);
};

struct StandinEvent {
  int device;
  bool timed;
  std::vector<std::pair<StandinStream*, size_t>> marks = {};
  Milliseconds time = 0;
  // If it was last recorded in a capture.
  bool captured = false;
  StandinGraph* capture = nullptr;  // null once that has ended
  Nodes tail = {};

  bool done() const;
};

struct Allocation {
  char* data;
  char* mapping;  // with a guard page at each end
  size_t mapped, bytes;
  int device;             // -1 for pinned host memory
  bool released = false;  // by cudaFreeAsync, which its stream has not reached
};

struct Machine {
  static constexpr int kDevices = 2;

  std::recursive_mutex mutex;
  std::map<std::string, long> calls;
  std::map<std::string, long> settings = {{"driver", 13000},
                                          {"devices", kDevices},
                                          {"memory", long(8) << 30},
                                          {"hung", 0},
                                          {"crashed", 0}};
  std::map<std::string, std::pair<cudaError_t, int>> failures;
  std::map<char*, Allocation> allocations;
  std::vector<StandinStream*> streams;
  std::set<StandinEvent*> events;
  std::set<StandinGraph*> captures;
  std::set<std::pair<int, const void*>> loaded_kernels;
  size_t uses = 0;
  Milliseconds host_time = 0;

  cudaError_t enter(const char* name);
  // The stream of that handle, or null if it is not a live one of the current device.
  StandinStream* find(cudaStream_t handle);
  cudaError_t enqueue(cudaStream_t handle, Operation operation, Milliseconds duration = 0);
  // Runs all that the device has queued.
  void drain(int device);
  // As the host's wait, which ends at `time`. Gives the error of a kernel that has crashed.
  cudaError_t block_on(const Operation& work, Milliseconds time);

  // These fail, and cancel the captures, if one is under way that forbids the call.
  cudaError_t refuse_unsafe_call();
  cudaError_t refuse_device_wide_call(int device);
  cudaError_t refuse_legacy_use(const StandinStream& stream, bool cancel = true);

  const Allocation* holder(const void* pointer) const;
  // For the length of `work`, opens those of one device's allocations that `pointers` lie in.
  // Then checks their canaries.
  void on_device(int device, const std::vector<const void*>& pointers, const Operation& work);
};

Machine& machine();
extern thread_local int current_context;  // a device, or -1
extern thread_local size_t calls_of_thread;
inline int current_device() { return current_context < 0 ? 0 : current_context; }
[[noreturn]] void die(const char* why);

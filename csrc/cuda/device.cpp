#include "cuda/device.h"

#include <map>

#include "cuda/errors.h"
#include "cuda/launch.h"
#include "cuda/pool.h"

namespace samefeed::cuda {
namespace {

constexpr size_t kPinnedCap = size_t(1) << 30;

cudaStream_t native(Stream stream) { return reinterpret_cast<cudaStream_t>(stream); }

int device_count() {
  enter_cuda();
  int count = 0;
  check(cudaGetDeviceCount(&count), "start CUDA");
  if (count == 0) fail(cudaErrorNoDevice, "start CUDA");
  return count;
}

Properties properties_of(int index) {
  cudaDeviceProp found;
  check(cudaGetDeviceProperties(&found, index), "read the device's properties");
  return {found.name, found.major, found.minor, found.multiProcessorCount, found.totalGlobalMem};
}

class Gpu final : public Device {
 public:
  explicit Gpu(int index)
      : index_(index),
        properties_(properties_of(index)),
        context_(index),
        pool_(context_, Pool::Memory::kDevice, properties_.memory / 16),
        staging_(context_, Pool::Memory::kDevice, properties_.memory / 16),
        pinned_(context_, Pool::Memory::kPinned, kPinnedCap) {
    const Context::Current current(context_);
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "create a stream");
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event");
  }

  size_t total_memory() const override { return properties_.memory; }
  Stream stream() const override { return reinterpret_cast<Stream>(stream_); }

  size_t free_memory() override {
    const Context::Current current(context_);
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "read the device's free memory");
    return free + pool_.idle_bytes();
  }

  // A consumer may drop a buffer while its kernels still read it, on a stream that it never
  // named or has since destroyed. So reuse is ordered after everything that is queued.
  std::shared_ptr<void> allocate(size_t bytes) override {
    const Context::Current current(context_);
    auto allocation = pool_.allocate(bytes);
    if (allocation.in_doubt) order_after_all();
    return std::move(allocation.memory);
  }

  std::shared_ptr<void> allocate_staging(size_t bytes) override {
    const Context::Current current(context_);
    return staging_.allocate(bytes).memory;
  }

  // Pinned memory is only used by `copy`, which finishes before it returns.
  std::shared_ptr<void> allocate_pinned(size_t bytes) override {
    const Context::Current current(context_);
    return pinned_.allocate(bytes).memory;
  }

  void copy(void* to, const void* from, size_t bytes) override {
    const Context::Current current(context_);
    const OutsideCapture allowed;
    if (bytes == 0) return;
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copy memory");
    check(cudaStreamSynchronize(stream_), "finish a copy");
  }

  void zero(void* to, size_t bytes, Stream stream) override {
    const Context::Current current(context_);
    check(cudaMemsetAsync(to, 0, bytes, native(stream)), "set device memory");
  }

  void wait(Stream stream) override {
    const Context::Current current(context_);
    check(cudaStreamSynchronize(native(stream)), "finish a batch");
  }

  void wait_all() override {
    const Context::Current current(context_);
    check(cudaDeviceSynchronize(), "wait for the device");
  }

  void order(Stream earlier, Stream later) override {
    if (earlier == later) return;
    const Context::Current current(context_);
    const std::lock_guard lock(event_mutex_);
    check(cudaEventRecord(event_, native(earlier)), "record an event");
    check(cudaStreamWaitEvent(native(later), event_, 0), "make a stream wait for a batch");
  }

  void order_after_all() override {
    const Context::Current current(context_);
    pool_.settle([&] {
      std::unique_lock lock(event_mutex_);
      if (context_.record_all(event_)) {
        return check(cudaStreamWaitEvent(stream_, event_, 0), "make a stream wait");
      }
      lock.unlock();
      wait_all();
    });
  }

  void fill(const Key& key, const FillField* fields, size_t count, const Position& position,
            void* const* outputs, Stream stream) override {
    const Context::Current current(context_);
    launch_fill(key, fields, count, position, outputs, queue_for(position, stream));
  }

  void gather(const Column* columns, size_t count, const Position& position, void* const* outputs,
              Stream stream) override {
    const Context::Current current(context_);
    launch_gather(columns, count, position, outputs, queue_for(position, stream));
  }

  std::shared_ptr<Replay> record_advance(const Cursor& cursor, Stream stream) override {
    const Context::Current current(context_);
    cudaStreamCaptureStatus status;
    cudaGraph_t graph = nullptr;
    check(cudaStreamGetCaptureInfo(native(stream), &status, nullptr, &graph), "find the capture");
    if (status != cudaStreamCaptureStatusActive) {
      throw std::runtime_error(
          "feed.capture(out) records into a CUDA graph, but its stream is not being captured; "
          "call it inside torch.cuda.graph(...), or use feed.batch(step, out=out)");
    }

    auto replay = std::make_shared<Replay>();
    replay->cursor = pool_.allocate_fresh(sizeof cursor);  // a fence would break the capture
    copy(replay->cursor.get(), &cursor, sizeof cursor);
    replay->graph_gone = watch(graph);
    launch_advance(static_cast<Cursor*>(replay->cursor.get()), queue(stream));
    return replay;
  }

 private:
  Queue queue(Stream stream) const { return {native(stream), properties_.multiprocessors}; }

  Queue queue_for(const Position& position, Stream stream) const {
    if (position.on_device == nullptr && stream != this->stream()) {
      cudaStreamCaptureStatus status;
      check(cudaStreamIsCapturing(native(stream), &status), "make a batch");
      if (status != cudaStreamCaptureStatusNone) {
        throw std::runtime_error(
            "a batch made while a CUDA graph is captured would be the same on every replay; use "
            "feed.capture(out), which gives the next step's batch each time");
      }
    }
    return queue(stream);
  }

  // A flag that CUDA sets once the graph, and every executable made from it, is destroyed.
  static std::shared_ptr<std::atomic<bool>> watch(cudaGraph_t graph) {
    using Flag = std::shared_ptr<std::atomic<bool>>;
    const Flag flag = std::make_shared<std::atomic<bool>>(false);
    auto held = std::make_unique<Flag>(flag);
    const auto on_destroyed = [](void* pointer) {
      **std::unique_ptr<Flag>(static_cast<Flag*>(pointer)) = true;
    };
    cudaUserObject_t object;
    check(
        cudaUserObjectCreate(&object, held.get(), on_destroyed, 1, cudaUserObjectNoDestructorSync),
        "tie memory to a graph");
    held.release();
    check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
          "tie memory to a graph");
    return flag;
  }

  const int index_;
  const Properties properties_;
  const Context context_;
  Pool pool_, staging_, pinned_;
  cudaStream_t stream_ = nullptr;
  // A wait keeps what the event had recorded at the time, so one event serves every hand-over.
  cudaEvent_t event_ = nullptr;
  std::mutex event_mutex_;
};

}  // namespace

bool built() { return true; }

Survey survey() {
  Survey found{CUDART_VERSION, 0, {}, ""};
  try {
    enter_cuda();
    cudaDriverGetVersion(&found.driver_version);
    const int count = device_count();
    for (int index = 0; index < count; ++index) found.devices.push_back(properties_of(index));
  } catch (const std::runtime_error& error) {
    found.problem = error.what();
  }
  return found;
}

Device& open(int index) {
  enter_cuda();
  static std::mutex mutex;
  static auto& devices = *new std::map<int, Gpu*>;  // batches may outlive static objects
  const std::lock_guard lock(mutex);
  if (const auto found = devices.find(index); found != devices.end()) return *found->second;
  const int count = device_count();
  if (index < 0 || index >= count) {
    const std::string last = "cuda:" + std::to_string(count - 1);
    throw std::runtime_error("there is no device cuda:" + std::to_string(index) +
                             "; this process sees " + (count == 1 ? "only " : "cuda:0 to ") + last +
                             ". Use one of those, or check CUDA_VISIBLE_DEVICES");
  }
  Gpu* gpu = new Gpu(index);
  return *(devices[index] = gpu);
}

int device_of(const void* pointer) {
  device_count();
  cudaPointerAttributes attributes;
  check(cudaPointerGetAttributes(&attributes, pointer), "find the device that holds a tensor");
  if (attributes.type != cudaMemoryTypeDevice && attributes.type != cudaMemoryTypeManaged) {
    throw std::invalid_argument("its __cuda_array_interface__ does not point to device memory");
  }
  return attributes.device;
}

}  // namespace samefeed::cuda

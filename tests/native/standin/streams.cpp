// Lazy streams, events, launches and graph capture.
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "cpu/float_mode.h"
#include "machine.h"

dim3 blockIdx, threadIdx, gridDim, blockDim;

namespace {

thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

using Translated = void(const void*, unsigned, unsigned, unsigned, unsigned);

// SAMEFEED_STANDIN_KERNELS names a library that runs nvcc's PTX in place of g++'s kernels.
Translated* translation_of(void* kernel) {
  const char* path = getenv("SAMEFEED_STANDIN_KERNELS");
  if (path == nullptr) return nullptr;
  Dl_info symbol;
  void* library = dlopen(path, RTLD_NOW);
  void* found = library && dladdr(kernel, &symbol) ? dlsym(library, symbol.dli_sname) : nullptr;
  if (found == nullptr) die("SAMEFEED_STANDIN_KERNELS lacks a kernel");
  return reinterpret_cast<Translated*>(found);
}

cudaError_t outcome() { return machine().trapped ? cudaErrorLaunchFailure : cudaSuccess; }

}  // namespace

void __trap() { machine().trapped = true; }

void StandinStream::run_until(size_t position) {
  while (done < position) {
    const Operation operation = std::move(queued.front());
    queued.pop_front();
    ++done;
    operation();
  }
}

StandinStream* Machine::find(cudaStream_t handle) {
  if (streams.empty()) {  // each device's legacy and per-thread streams
    for (int i = 0; i < 2 * kDevices; ++i) streams.push_back(new StandinStream{i / 2, {}});
  }
  const auto number = reinterpret_cast<uintptr_t>(handle);
  if (number <= 2) return streams[2 * current_device() + (number == 2)];
  if (std::find(streams.begin(), streams.end(), handle) == streams.end() || handle->destroyed) {
    die("used a stream that does not exist");
  }
  return handle->device == current_device() ? handle : nullptr;
}

cudaError_t Machine::enqueue(cudaStream_t handle, Operation operation) {
  StandinStream* stream = find(handle);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  if (stream->capture) {
    stream->capture->nodes.push_back(std::move(operation));
  } else {
    stream->queued.push_back(std::move(operation));
    stream->last_use = ++clock;
  }
  return cudaSuccess;
}

// The newest work goes first, which is the worst order for code that forgot a wait.
void Machine::drain(int device) {
  std::vector<StandinStream*> order = streams;
  std::sort(order.begin(), order.end(), [](auto* a, auto* b) { return a->last_use > b->last_use; });
  for (StandinStream* stream : order) {
    if (stream->device == device) stream->run_until(stream->end());
  }
}

cudaError_t Machine::refuse_in_capture(bool even_if_relaxed) {
  if (capture_mode == cudaStreamCaptureModeRelaxed && !even_if_relaxed) return cudaSuccess;
  cudaError_t error = cudaSuccess;
  for (StandinStream* stream : streams) {
    if (stream->capture == nullptr) continue;
    stream->capture->broken = true;
    error = cudaErrorStreamCaptureUnsupported;
  }
  return error;
}

cudaError_t standin_launch(const cudaLaunchConfig_t& config, void* kernel, const void* parameter,
                           size_t bytes, void (*run)(void*, const void*)) {
  STANDIN_CALL_AS("cudaLaunchKernelEx");
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.x == 0 || grid.x >> 31 || block.x == 0 || block.x > 1024 || bytes > 4096 ||
      grid.y * grid.z * block.y * block.z != 1) {
    return cudaErrorInvalidConfiguration;
  }
  std::vector<std::max_align_t> copy(bytes / sizeof(std::max_align_t) + 1);
  memcpy(copy.data(), parameter, bytes);
  const auto every_thread = [=, translated = translation_of(kernel)] {
    const samefeed::cpu::DefaultFloatMode mode;  // a device does not see the host's
    gridDim = grid;
    blockDim = block;
    for (blockIdx.x = grid.x; blockIdx.x-- > 0;) {
      for (threadIdx.x = 0; threadIdx.x < block.x; ++threadIdx.x) {
        if (translated) {
          translated(copy.data(), blockIdx.x, threadIdx.x, grid.x, block.x);
        } else {
          run(kernel, copy.data());
        }
      }
    }
  };
  return machine().enqueue(
      config.stream, [=, device = current_device()] { machine().on_device(device, every_thread); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  STANDIN_CALL;
  machine().find(nullptr);
  machine().streams.push_back(*stream = new StandinStream{current_device(), {}});
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  STANDIN_CALL;
  StandinStream* stream = machine().find(handle);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  if (const cudaError_t error = machine().refuse_in_capture(stream->capture)) return error;
  stream->run_until(stream->end());
  return outcome();
}

cudaError_t cudaDeviceSynchronize() {
  STANDIN_CALL;
  if (const cudaError_t error = machine().refuse_in_capture(true)) return error;
  machine().drain(current_device());
  return outcome();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  STANDIN_CALL;
  *event = new StandinEvent{current_device(), {}};
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  STANDIN_CALL;
  StandinStream* stream = machine().find(handle);
  if (stream == nullptr || stream->device != event->device) return cudaErrorInvalidResourceHandle;
  event->marks = {{stream, stream->end()}};
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  STANDIN_CALL;
  return machine().enqueue(handle, [marks = event->marks] {
    for (const auto& [stream, position] : marks) stream->run_until(position);
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t* graph) {
  STANDIN_CALL;
  const StandinStream* stream = machine().find(handle);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  *status = stream->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (graph != nullptr) *graph = stream->capture;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(handle, status, nullptr, nullptr);
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, void (*destroy)(void*),
                                 unsigned, unsigned) {
  STANDIN_CALL;
  *object = new std::function<void()>([=] { destroy(pointer); });
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned,
                                      unsigned) {
  STANDIN_CALL;
  graph->objects.push_back(object);
  return cudaSuccess;
}

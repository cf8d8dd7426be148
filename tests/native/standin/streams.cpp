// Lazy streams, and launches.
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "cpu/float_mode.h"
#include "machine.h"

dim3 blockIdx, threadIdx, gridDim, blockDim;

namespace {

using Translated = void(const void*, unsigned, unsigned, unsigned, unsigned,
                        decltype(standin_exchange)*);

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

// CUDA loads a kernel on first use, for which it may wait for the device.
void load(const void* kernel) {
  if (machine().loaded_kernels.emplace(current_device(), kernel).second) {
    ++machine().calls["load a kernel"];
  }
}

}  // namespace

void __trap() { machine().settings["crashed"] = 1; }

void StandinStream::run_until(size_t position) {
  while (done < position) {
    queued.front()();  // it stays there if it hangs
    queued.pop_front();
    ++done;
  }
}

StandinStream* Machine::find(cudaStream_t handle) {
  if (streams.empty()) {  // each device's legacy and per-thread streams
    for (int i = 0; i < 2 * kDevices; ++i) {
      streams.push_back(new StandinStream{i / 2, true, i % 2 == 0});
    }
  }
  const auto number = reinterpret_cast<uintptr_t>(handle);
  if (number <= 2) return streams[2 * current_device() + (number == 2)];
  if (std::find(streams.begin(), streams.end(), handle) == streams.end() || handle->destroyed) {
    die("used a stream that does not exist");
  }
  return handle->device == current_device() ? handle : nullptr;
}

cudaError_t Machine::enqueue(cudaStream_t handle, Operation operation, Milliseconds duration) {
  StandinStream* stream = find(handle);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  STANDIN_TRY(refuse_legacy_use(*stream));
  if (StandinGraph* graph = stream->capture) {
    if (graph->broken) return cudaErrorStreamCaptureInvalidated;
    Milliseconds start = 0;
    for (const size_t node : stream->tail) start = std::max(start, graph->nodes[node].end);
    graph->nodes.push_back({std::move(operation), stream->tail, start + duration});
    stream->tail = {graph->nodes.size() - 1};
  } else {
    stream->queued.push_back(std::move(operation));
    stream->last_use = ++uses;
    stream->time = std::max(stream->time, host_time) + duration;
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

cudaError_t Machine::block_on(const Operation& work, Milliseconds time) {
  try {
    work();
  } catch (const Hung&) {
    die("the host waits for work that hangs, in a call that nothing can interrupt");
  }
  host_time = std::max(host_time, time);
  return settings["crashed"] ? cudaErrorLaunchFailure : cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* kernel) {
  STANDIN_CALL;
  load(kernel);
  return cudaSuccess;
}

cudaError_t standin_launch(const cudaLaunchConfig_t& config, void* kernel, const void* parameter,
                           size_t bytes, void (*run)(void*, const void*)) {
  STANDIN_CALL_AS("cudaLaunchKernelEx");
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.x == 0 || grid.x >> 31 || block.x == 0 || block.x > 1024 || bytes > 4096 ||
      grid.y * grid.z * block.y * block.z != 1) {
    return cudaErrorInvalidConfiguration;
  }
  load(kernel);
  std::vector<std::max_align_t> copy(bytes / sizeof(std::max_align_t) + 1);
  memcpy(copy.data(), parameter, bytes);
  std::vector<const void*> words(bytes / sizeof(void*));  // any of which may be an address
  memcpy(words.data(), parameter, words.size() * sizeof(void*));
  const auto every_thread = [=, translated = translation_of(kernel)] {
    const samefeed::cpu::DefaultFloatMode mode;  // a device does not see the host's
    gridDim = grid;
    blockDim = block;
    const Operation thread = [&] {
      if (!translated) return run(kernel, copy.data());
      translated(copy.data(), blockIdx.x, threadIdx.x, grid.x, block.x, standin_exchange);
    };
    for (blockIdx.x = grid.x; blockIdx.x-- > 0;) run_block(thread);
  };
  return machine().enqueue(config.stream, [=, device = current_device()] {
    machine().on_device(device, words, every_thread);
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  STANDIN_CALL;
  machine().find(nullptr);
  *stream = new StandinStream{current_device(), (flags & cudaStreamNonBlocking) == 0};
  machine().streams.push_back(*stream);
  return cudaSuccess;
}

// What is queued still runs, as on a GPU.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  STANDIN_CALL;
  stream->destroyed = true;
  return cudaSuccess;
}

cudaError_t cudaStreamGetId(cudaStream_t handle, unsigned long long* id) {
  STANDIN_CALL;
  const StandinStream* stream = machine().find(handle);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  if (stream->capture) return stream->capture->invalidate(cudaErrorStreamCaptureUnsupported);
  *id = reinterpret_cast<uintptr_t>(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  STANDIN_CALL;
  StandinStream* stream = machine().find(handle);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  if (stream->capture) return stream->capture->invalidate(cudaErrorStreamCaptureUnsupported);
  STANDIN_TRY(machine().refuse_legacy_use(*stream));
  STANDIN_TRY(machine().refuse_unsafe_call());
  return machine().block_on([&] { stream->run_until(stream->end()); }, stream->time);
}

cudaError_t cudaDeviceSynchronize() {
  STANDIN_CALL;
  STANDIN_TRY(machine().refuse_device_wide_call(current_device()));
  Milliseconds time = 0;
  for (const StandinStream* stream : machine().streams) {
    if (stream->device == current_device()) time = std::max(time, stream->time);
  }
  return machine().block_on([] { machine().drain(current_device()); }, time);
}

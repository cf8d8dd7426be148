// The driver calls that samefeed looks up, and those with which the device tests play a consumer.
// On a GPU the tests find the same names in libcuda.
#include <cstring>

#include "machine.h"

STANDIN_EXPORT cudaError_t cuInit(unsigned) { return cudaSuccess; }

STANDIN_EXPORT cudaError_t cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
  *context = device + 1;
  return cudaSuccess;
}

STANDIN_EXPORT cudaError_t cuCtxGetCurrent(void** context) {
  *context = reinterpret_cast<void*>(intptr_t(current_context + 1));
  return cudaSuccess;
}

STANDIN_EXPORT cudaError_t cuCtxSetCurrent(void* context) {
  current_context = int(reinterpret_cast<intptr_t>(context)) - 1;
  return cudaSuccess;
}

STANDIN_EXPORT cudaError_t cuCtxRecordEvent(void* context, cudaEvent_t event) {
  STANDIN_CALL;
  if (const cudaError_t error = machine().refuse_in_capture(true)) return error;
  if (event->device + 1 != reinterpret_cast<intptr_t>(context)) {
    return cudaErrorInvalidResourceHandle;
  }
  event->marks.clear();
  for (StandinStream* stream : machine().streams) {
    if (stream->device == event->device) event->marks.emplace_back(stream, stream->end());
  }
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  STANDIN_CALL_AS((std::string("find ") + name).c_str());
  const std::map<std::string, void*> functions = {
      {"cuCtxGetCurrent", reinterpret_cast<void*>(cuCtxGetCurrent)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(cuCtxSetCurrent)},
      {"cuCtxRecordEvent", reinterpret_cast<void*>(cuCtxRecordEvent)}};
  *function = functions.at(name);
  *found = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

STANDIN_EXPORT cudaError_t cuCtxSynchronize() { return cudaDeviceSynchronize(); }

STANDIN_EXPORT cudaError_t cuMemAlloc_v2(void** pointer, size_t bytes) {
  return cudaMalloc(pointer, bytes);
}

STANDIN_EXPORT cudaError_t cuMemFree_v2(void* pointer) { return cudaFree(pointer); }

STANDIN_EXPORT cudaError_t cuMemcpyAsync(void* to, void* from, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

STANDIN_EXPORT cudaError_t cuStreamCreate(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithFlags(stream, flags);
}

STANDIN_EXPORT cudaError_t cuStreamSynchronize(cudaStream_t stream) {
  return cudaStreamSynchronize(stream);
}

// What is queued still runs, as on a GPU.
STANDIN_EXPORT cudaError_t cuStreamDestroy_v2(cudaStream_t stream) {
  STANDIN_CALL;
  stream->destroyed = true;
  return cudaSuccess;
}

STANDIN_EXPORT cudaError_t cuStreamBeginCapture_v2(cudaStream_t stream, int) {
  STANDIN_CALL;
  stream->capture = new StandinGraph;
  return cudaSuccess;
}

STANDIN_EXPORT cudaError_t cuStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  STANDIN_CALL;
  *graph = stream->capture;
  stream->capture = nullptr;
  return (*graph)->broken ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

STANDIN_EXPORT cudaError_t cuGraphInstantiateWithFlags(cudaGraph_t* executable, cudaGraph_t graph,
                                                       unsigned long long) {
  STANDIN_CALL;
  ++graph->references;
  *executable = graph;
  return cudaSuccess;
}

STANDIN_EXPORT cudaError_t cuGraphLaunch(cudaGraph_t executable, cudaStream_t stream) {
  STANDIN_CALL;
  return machine().enqueue(stream, [nodes = executable->nodes] {
    for (const Operation& node : nodes) node();
  });
}

STANDIN_EXPORT cudaError_t cuGraphDestroy(cudaGraph_t graph) {
  STANDIN_CALL;
  if (--graph->references > 0) return cudaSuccess;
  machine().drain(current_device());
  for (const cudaUserObject_t object : graph->objects) {
    (*object)();
    delete object;
  }
  delete graph;
  return cudaSuccess;
}

STANDIN_EXPORT cudaError_t cuGraphExecDestroy(cudaGraph_t executable) {
  return cuGraphDestroy(executable);
}

// The part of the CUDA runtime that samefeed uses, so that g++ can compile the real .cu files.
// For tests only. It is not a GPU, and yields no timing.
#pragma once

#include <cstddef>
#include <functional>

#define CUDART_VERSION 13000
#define __global__ __attribute__((visibility("default")))
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __grid_constant__
#define __launch_bounds__(...)

#define STANDIN_ERRORS(X)                     \
  X(cudaSuccess, 0)                           \
  X(cudaErrorInvalidValue, 1)                 \
  X(cudaErrorMemoryAllocation, 2)             \
  X(cudaErrorInitializationError, 3)          \
  X(cudaErrorInvalidConfiguration, 9)         \
  X(cudaErrorStubLibrary, 34)                 \
  X(cudaErrorInsufficientDriver, 35)          \
  X(cudaErrorNoDevice, 100)                   \
  X(cudaErrorInvalidDevice, 101)              \
  X(cudaErrorNoKernelImageForDevice, 209)     \
  X(cudaErrorUnsupportedPtxVersion, 222)      \
  X(cudaErrorInvalidResourceHandle, 400)      \
  X(cudaErrorIllegalState, 401)               \
  X(cudaErrorNotReady, 600)                   \
  X(cudaErrorIllegalAddress, 700)             \
  X(cudaErrorLaunchOutOfResources, 701)       \
  X(cudaErrorAssert, 710)                     \
  X(cudaErrorMisalignedAddress, 716)          \
  X(cudaErrorLaunchFailure, 719)              \
  X(cudaErrorDevicesUnavailable, 46)          \
  X(cudaErrorSystemDriverMismatch, 803)       \
  X(cudaErrorCompatNotSupportedOnDevice, 804) \
  X(cudaErrorStreamCaptureIsolation, 905)     \
  X(cudaErrorStreamCaptureUnsupported, 900)   \
  X(cudaErrorStreamCaptureInvalidated, 901)   \
  X(cudaErrorStreamCaptureMerge, 902)         \
  X(cudaErrorStreamCaptureUnmatched, 903)     \
  X(cudaErrorStreamCaptureUnjoined, 904)      \
  X(cudaErrorStreamCaptureImplicit, 906)      \
  X(cudaErrorCapturedEvent, 907)              \
  X(cudaErrorStreamCaptureWrongThread, 908)

#define STANDIN_ENUMERATOR(name, code) name = code,
enum cudaError_t { STANDIN_ERRORS(STANDIN_ENUMERATOR) };
enum cudaMemcpyKind { cudaMemcpyDefault = 4 };
enum cudaStreamCaptureMode {
  cudaStreamCaptureModeGlobal,
  cudaStreamCaptureModeThreadLocal,
  cudaStreamCaptureModeRelaxed
};
enum cudaStreamCaptureStatus {
  cudaStreamCaptureStatusNone,
  cudaStreamCaptureStatusActive,
  cudaStreamCaptureStatusInvalidated
};
enum cudaDriverEntryPointQueryResult {
  cudaDriverEntryPointSuccess,
  cudaDriverEntryPointSymbolNotFound
};
constexpr unsigned cudaEnableDefault = 0, cudaStreamNonBlocking = 1, cudaEventDefault = 0,
                   cudaEventDisableTiming = 2, cudaUserObjectNoDestructorSync = 1,
                   cudaGraphUserObjectMove = 1;

using cudaStream_t = struct StandinStream*;
using cudaEvent_t = struct StandinEvent*;
using cudaGraph_t = struct StandinGraph*;
using cudaGraphExec_t = cudaGraph_t;
using cudaUserObject_t = std::function<void()>*;

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct cudaDeviceProp {
  char name[256];
  size_t totalGlobalMem;
  int major, minor, multiProcessorCount, pciDomainID, pciBusID, pciDeviceID;
};
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

extern dim3 blockIdx, threadIdx, gridDim, blockDim;
void __trap();
inline int __clz(unsigned word) { return word == 0 ? 32 : __builtin_clz(word); }

// Waits for the warp's other lanes, and gives the word of each.
const unsigned* standin_exchange(unsigned mask, unsigned word);

inline void __syncwarp() { standin_exchange(~0u, 0); }

inline unsigned __shfl_sync(unsigned mask, unsigned word, unsigned lane) {
  return standin_exchange(mask, word)[lane % 32];
}

inline unsigned __ballot_sync(unsigned mask, bool condition) {
  const unsigned* votes = standin_exchange(mask, condition);
  unsigned lanes = 0;
  for (unsigned lane = 0; lane < 32; ++lane) lanes |= votes[lane] << lane;
  return lanes;
}

const char* cudaGetErrorName(cudaError_t);
const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaGetLastError();
cudaError_t cudaDriverGetVersion(int*);
cudaError_t cudaGetDriverEntryPointByVersion(const char*, void**, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*);
cudaError_t cudaGetDeviceCount(int*);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp*, int);
cudaError_t cudaSetDevice(int);
cudaError_t cudaDeviceSynchronize();

cudaError_t cudaMalloc(void**, size_t);
cudaError_t cudaFree(void*);
cudaError_t cudaMallocAsync(void**, size_t, cudaStream_t);
cudaError_t cudaFreeAsync(void*, cudaStream_t);
cudaError_t cudaMallocHost(void**, size_t);
cudaError_t cudaFreeHost(void*);
cudaError_t cudaMemGetInfo(size_t*, size_t*);
cudaError_t cudaMemcpyAsync(void*, const void*, size_t, cudaMemcpyKind, cudaStream_t);
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t);

cudaError_t cudaStreamCreateWithFlags(cudaStream_t*, unsigned);
cudaError_t cudaStreamDestroy(cudaStream_t);
cudaError_t cudaStreamGetId(cudaStream_t, unsigned long long*);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t*, unsigned);
cudaError_t cudaEventDestroy(cudaEvent_t);
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t);
cudaError_t cudaEventQuery(cudaEvent_t);
cudaError_t cudaEventSynchronize(cudaEvent_t);
cudaError_t cudaEventElapsedTime(float*, cudaEvent_t, cudaEvent_t);

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*);
cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode);
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t*);
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus*);
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus*, unsigned long long*,
                                     cudaGraph_t*);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t*, cudaGraph_t, unsigned long long);
cudaError_t cudaGraphGetNodes(cudaGraph_t, void* nodes, size_t* count);
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t);
cudaError_t cudaGraphDestroy(cudaGraph_t);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t);
cudaError_t cudaUserObjectCreate(cudaUserObject_t*, void*, void (*)(void*), unsigned, unsigned);
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned);

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* kernel);
cudaError_t standin_launch(const cudaLaunchConfig_t&, void* kernel, const void* parameter,
                           size_t bytes, void (*run)(void* kernel, const void* parameter));

template <class Parameter, class Argument>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameter),
                               const Argument& argument) {
  const Parameter parameter = argument;
  return standin_launch(
      *config, reinterpret_cast<void*>(kernel), &parameter, sizeof parameter,
      [](void* function, const void* copy) {
        reinterpret_cast<void (*)(Parameter)>(function)(*static_cast<const Parameter*>(copy));
      });
}

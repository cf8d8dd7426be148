// Devices, errors, and the controls with which tests make calls fail and count them.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "machine.h"

thread_local int current_context = -1;

Machine& machine() {
  static Machine& only = *new Machine;
  return only;
}

void die(const char* why) {
  fprintf(stderr, "CUDA stand-in: %s\n", why);
  abort();
}

cudaError_t Machine::enter(const char* name) {
  ++calls[name];
  auto& [error, times] = failures[name];
  return times > 0 && times-- ? error : cudaSuccess;
}

STANDIN_EXPORT void standin_fail(const char* name, int error, int times) {
  const std::lock_guard lock(machine().mutex);
  machine().failures[name] = {cudaError_t(error), times};
}

STANDIN_EXPORT long standin_calls(const char* name) {
  const std::lock_guard lock(machine().mutex);
  return machine().calls[name];
}

// Returns the value that the setting had.
STANDIN_EXPORT long standin_set(const char* name, long value) {
  const std::lock_guard lock(machine().mutex);
  std::swap(machine().settings.at(name), value);
  return value;
}

const char* cudaGetErrorName(cudaError_t error) {
#define STANDIN_NAME(name, code) \
  if (error == name) return #name;
  STANDIN_ERRORS(STANDIN_NAME)
  return "cudaErrorUnknown";
}

const char* cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  STANDIN_CALL;
  *version = int(machine().settings["driver"]);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  STANDIN_CALL;
  if (machine().settings["driver"] < CUDART_VERSION) return cudaErrorInsufficientDriver;
  *count = int(machine().settings["devices"]);
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

// One device is so small that threads loop, and the other so large that they do not.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  STANDIN_CALL;
  *properties = {"host stand-in", size_t(machine().settings["memory"]), 0, 0, device ? 1024 : 1};
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  STANDIN_CALL;
  if (device < 0 || device >= machine().settings["devices"]) return cudaErrorInvalidDevice;
  current_context = device;
  return cudaSuccess;
}

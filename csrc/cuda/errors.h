// CUDA's error codes as exceptions that name the cause and the cure.
#pragma once

#include <cuda_runtime.h>

#include <string>

namespace samefeed::cuda {

// `doing` completes "could not ...".
[[noreturn]] void fail(cudaError_t error, const std::string& doing);

inline void check(cudaError_t error, const char* doing) {
  if (error != cudaSuccess) fail(error, doing);
}

// Call before any use of CUDA: it cannot be used in a child forked after it started.
void enter_cuda();
bool forked_after_start();

}  // namespace samefeed::cuda

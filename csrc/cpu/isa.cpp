#include "cpu/isa.h"

#include <atomic>
#include <stdexcept>

namespace samefeed::cpu {
namespace {

std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> found = {&kScalar};
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every CPU with these two has F16C, which not every compiler can ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back(&kAvx2);
#ifndef SAMEFEED_EMULATED_AVX512
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return found;
  }
#endif
  found.push_back(&kAvx512);
#elif defined(__aarch64__)
  found.push_back(&kNeon);
#endif
  return found;
}

std::atomic<const Kernels*> active{supported().back()};

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Kernels* set : supported()) names.emplace_back(set->name);
  return names;
}

void use_isa(const std::string& name) {
  std::string names;
  for (const Kernels* set : supported()) {
    if (name == set->name) return active.store(set, std::memory_order_relaxed);
    names += (names.empty() ? "" : ", ") + std::string(set->name);
  }
  throw std::invalid_argument("this CPU runs " + names);
}

const Kernels& kernels() { return *active.load(std::memory_order_relaxed); }

}  // namespace samefeed::cpu

// Heap memory that ends with its last byte, so that a sanitizer sees any overrun.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>
#include <stdexcept>

class Buffer {
 public:
  // The data begins `lead` bytes after a cache line does.
  explicit Buffer(size_t bytes, size_t lead = 0) : bytes_(bytes), lead_(lead) {
    void* memory = nullptr;
    if (posix_memalign(&memory, 64, lead + bytes) != 0) throw std::bad_alloc();
    memory_.reset(static_cast<char*>(memory));
    std::fill_n(memory_.get(), lead + bytes, kUnwritten);
  }

  char* data() const { return memory_.get() + lead_; }
  size_t size() const { return bytes_; }

  void check_lead() const {
    if (std::any_of(memory_.get(), data(), [](char byte) { return byte != kUnwritten; })) {
      throw std::runtime_error("bytes before an output were written");
    }
  }

 private:
  static constexpr char kUnwritten = char(0xa5);
  struct Free {
    void operator()(char* memory) const { free(memory); }
  };

  std::unique_ptr<char, Free> memory_;
  size_t bytes_, lead_;
};

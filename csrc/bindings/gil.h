// Giving up the GIL and taking it back, in threads that may outlive the interpreter.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <chrono>

namespace samefeed::bindings {

// Calls a function of Python's C API that may wait for the GIL. Before 3.14, Python ends a thread
// that does so during shutdown by unwinding its stack, which aborts the process at the first C++
// destructor. The thread sleeps here instead, as later versions make it do.
template <class Call>
auto or_sleep_through_exit(Call&& call) noexcept {
  try {
    return call();
  } catch (...) {
    for (;;) pause();
  }
}

// To be used in place of py::gil_scoped_release.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() { take(); }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  // Runs the handlers of pending signals, and throws what they raise, such as KeyboardInterrupt.
  // That needs the GIL, which a busy thread keeps for 5 ms, so most calls do nothing.
  void check_signals() {
    if (Clock::now() - checked_ < kSignalPeriod) return;
    take();
    checked_ = Clock::now();
    const WithoutGilAgain after{};
    if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kSignalPeriod{100};

  struct WithoutGilAgain {
    ~WithoutGilAgain() { PyEval_SaveThread(); }
  };

  void take() {
    or_sleep_through_exit([this] { PyEval_RestoreThread(state_); });
  }

  PyThreadState* const state_;
  Clock::time_point checked_ = Clock::now();
};

}  // namespace samefeed::bindings

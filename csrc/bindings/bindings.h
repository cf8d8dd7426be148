// The parts of the extension module: all that touches Python, and none of the work itself.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "core/dtype.h"

namespace samefeed::bindings {

namespace py = pybind11;

// A share in a block of host or device memory.
struct Memory {
  std::shared_ptr<void> block;
};

inline void* to_pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

inline DType to_dtype(unsigned code) {
  if (code >= kDTypeCount) throw py::value_error("no dtype has this number");
  return DType(code);
}

inline DType to_float_dtype(unsigned code) {
  if (code >= kDTypeCount || !is_float(DType(code))) {
    throw py::value_error("only floats can be NaN or infinite");
  }
  return DType(code);
}

void bind_devices(py::module_& module);
void bind_dlpack(py::module_& module);
void bind_images(py::module_& module);
void bind_orders(py::module_& module);
void bind_plans(py::module_& module);
void bind_ragged(py::module_& module);
void bind_refills(py::module_& module);

}  // namespace samefeed::bindings

#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "cpu/finite.h"
#include "cpu/float_mode.h"
#include "cpu/isa.h"
#include "cpu/thread_pool.h"
#include "memory/block_cache.h"
#include "memory/host_pool.h"

using namespace samefeed;
using namespace samefeed::bindings;

PYBIND11_MODULE(_core, module) {
  // Python programs expect the first kind from the host, and the second from a device.
  const py::tuple kinds =
      py::make_tuple(py::handle(PyExc_MemoryError), py::handle(PyExc_RuntimeError));
  py::register_exception<OutOfMemory>(module, "OutOfMemoryError", kinds);

  py::list dtypes;
  for (const auto& [name, kind, bytes] : kDTypes) dtypes.append(py::make_tuple(name, kind, bytes));
  module.attr("DTYPES") = py::tuple(dtypes);

  module.def("isa", [] { return cpu::kernels().name; });
  module.def("supported_isas", &cpu::supported_isas);
  module.def("use_isa", &cpu::use_isa);
  module.def("num_threads", &cpu::num_threads);
  module.def("set_num_threads", &cpu::set_num_threads);
  module.def("set_pool_cap", &host_pool::set_cap);
  module.def("pool_idle_bytes", &host_pool::idle_bytes);
  module.def("empty_pool", &host_pool::empty);
  module.def("all_finite", [](uintptr_t data, size_t count, unsigned code) {
    const DType dtype = to_float_dtype(code);
    const WithoutGil released;
    return cpu::all_finite(to_pointer(data), count, dtype);
  });
  module.def("in_default_float_mode", [](const py::function& function) {
    const cpu::DefaultFloatMode mode;
    PyObject* result = or_sleep_through_exit([&] { return PyObject_CallNoArgs(function.ptr()); });
    if (result == nullptr) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  });

  py::class_<Memory>(module, "Memory").def_property_readonly("pointer", [](const Memory& memory) {
    return reinterpret_cast<uintptr_t>(memory.block.get());
  });

  bind_devices(module);
  bind_dlpack(module);
  bind_orders(module);
  bind_plans(module);
  bind_ragged(module);
  bind_images(module);
  bind_refills(module);
}

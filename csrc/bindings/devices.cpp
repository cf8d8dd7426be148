#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "cuda/device.h"

namespace samefeed::bindings {

void bind_devices(py::module_& module) {
  using cuda::Device;
  const py::call_guard<WithoutGil> blocking;

  py::class_<cuda::Properties>(module, "Properties")
      .def_readonly("name", &cuda::Properties::name)
      .def_readonly("major", &cuda::Properties::major)
      .def_readonly("minor", &cuda::Properties::minor)
      .def_readonly("memory", &cuda::Properties::memory);

  py::class_<cuda::Survey>(module, "Survey")
      .def_readonly("runtime_version", &cuda::Survey::runtime_version)
      .def_readonly("driver_version", &cuda::Survey::driver_version)
      .def_readonly("devices", &cuda::Survey::devices)
      .def_readonly("problem", &cuda::Survey::problem);

  py::class_<cuda::Replay, std::shared_ptr<cuda::Replay>>(module, "Replay")
      .def_property_readonly("graph_gone",
                             [](const cuda::Replay& replay) { return replay.graph_gone->load(); });

  py::class_<Device, std::unique_ptr<Device, py::nodelete>>(module, "Gpu")
      .def_property_readonly("stream", &Device::stream)
      .def_property_readonly("total_memory", &Device::total_memory)
      .def("free_memory", &Device::free_memory)
      .def(
          "allocate", [](Device& gpu, size_t bytes) { return Memory{gpu.allocate(bytes)}; },
          blocking)
      .def(
          "allocate_staging",
          [](Device& gpu, size_t bytes) { return Memory{gpu.allocate_staging(bytes)}; }, blocking)
      .def(
          "allocate_pinned",
          [](Device& gpu, size_t bytes) { return Memory{gpu.allocate_pinned(bytes)}; }, blocking)
      .def(
          "copy",
          [](Device& gpu, uintptr_t to, uintptr_t from, size_t bytes) {
            gpu.copy(to_pointer(to), to_pointer(from), bytes);
          },
          blocking)
      .def("zero", [](Device& gpu, uintptr_t to, size_t bytes,
                      cuda::Stream stream) { gpu.zero(to_pointer(to), bytes, stream); })
      .def("wait", &Device::wait, blocking)
      .def("wait_all", &Device::wait_all, blocking)
      .def("order", &Device::order)
      .def("order_after_all", &Device::order_after_all, blocking);

  module.def("cuda_built", &cuda::built);
  module.def("survey", &cuda::survey);
  module.def("open_gpu", &cuda::open, py::return_value_policy::reference);
  module.def("device_of", [](uintptr_t address) { return cuda::device_of(to_pointer(address)); });
}

}  // namespace samefeed::bindings

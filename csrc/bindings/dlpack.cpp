// DLPack capsules, legacy and versioned, in both directions.
#include <pybind11/stl.h>

#include <optional>
#include <vector>

#include "bindings/bindings.h"
#include "bindings/gil.h"

namespace samefeed::bindings {
namespace {

// The layouts that the DLPack 1.x ABI fixes.
struct Tensor {
  void* data;
  int32_t device_type, device_index;
  int32_t rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Legacy {
  static constexpr const char* kName = "dltensor";
  Tensor tensor;
  void* context;
  void (*deleter)(Legacy*);
};

struct Versioned {
  static constexpr const char* kName = "dltensor_versioned";
  uint32_t major, minor;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  Tensor tensor;
};

constexpr uint64_t kReadOnly = 1, kCopied = 2;

template <class Managed>
struct Export {
  Managed managed;
  std::shared_ptr<void> owner;
  std::vector<int64_t> shape, strides;
};

template <class Managed>
py::capsule make_capsule(Managed managed, std::shared_ptr<void> owner, std::vector<int64_t> shape) {
  auto held = std::make_unique<Export<Managed>>(Export<Managed>{managed, owner, shape, shape});
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) held->strides[axis] = stride;
  held->managed.tensor.shape = held->shape.data();
  held->managed.tensor.strides = held->strides.data();
  held->managed.context = held.get();
  held->managed.deleter = [](Managed* self) {
    delete static_cast<Export<Managed>*>(self->context);
  };
  // A consumer renames the capsule when it takes over the duty to delete.
  py::capsule capsule(&held->managed, Managed::kName, [](PyObject* self) {
    if (!PyCapsule_IsValid(self, Managed::kName)) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::kName));
    unused->deleter(unused);
  });
  held.release();
  return capsule;
}

// Consumers let go from any thread, and some only after the interpreter has shut down.
std::shared_ptr<void> share(const py::object& owner) {
  if (py::isinstance<Memory>(owner)) return owner.cast<const Memory&>().block;
  return {owner.inc_ref().ptr(), [](PyObject* object) {
            if (!Py_IsInitialized()) return;
            or_sleep_through_exit([object] {
              const PyGILState_STATE state = PyGILState_Ensure();
              Py_DECREF(object);
              PyGILState_Release(state);
            });
          }};
}

py::capsule to_capsule(const py::object& owner, uintptr_t address, std::vector<int64_t> shape,
                       std::pair<uint8_t, uint8_t> dtype, std::pair<int32_t, int32_t> device,
                       bool versioned, bool copied) {
  const Tensor tensor{to_pointer(address),
                      device.first,
                      device.second,
                      int32_t(shape.size()),
                      dtype.first,
                      dtype.second,
                      1,
                      nullptr,
                      nullptr,
                      0};
  if (!versioned) return make_capsule(Legacy{tensor, nullptr, nullptr}, share(owner), shape);
  const Versioned managed{1, 1, nullptr, nullptr, copied ? kCopied : 0, tensor};
  return make_capsule(managed, share(owner), shape);
}

// Leaves the capsule unconsumed: it keeps the memory alive, and frees it when it goes.
py::tuple read_capsule(const py::object& capsule) {
  const Tensor* tensor = nullptr;
  uint64_t flags = 0;
  if (PyCapsule_IsValid(capsule.ptr(), Legacy::kName)) {
    tensor = &static_cast<Legacy*>(PyCapsule_GetPointer(capsule.ptr(), Legacy::kName))->tensor;
  } else if (PyCapsule_IsValid(capsule.ptr(), Versioned::kName)) {
    auto* managed = static_cast<Versioned*>(PyCapsule_GetPointer(capsule.ptr(), Versioned::kName));
    if (managed->major == 1) {
      tensor = &managed->tensor;
      flags = managed->flags;
    }
  }
  if (tensor == nullptr) throw py::type_error("its __dlpack__ gave no unused DLPack 1 capsule");
  std::optional<std::vector<int64_t>> strides;
  if (tensor->strides) strides.emplace(tensor->strides, tensor->strides + tensor->rank);
  return py::make_tuple(reinterpret_cast<uintptr_t>(tensor->data) + tensor->byte_offset,
                        std::vector<int64_t>(tensor->shape, tensor->shape + tensor->rank), strides,
                        std::pair(tensor->code, tensor->bits * tensor->lanes),
                        std::pair(tensor->device_type, tensor->device_index),
                        (flags & (kReadOnly | kCopied)) == 0);
}

}  // namespace

void bind_dlpack(py::module_& module) {
  module.def("to_capsule", &to_capsule);
  module.def("read_capsule", &read_capsule);
}

}  // namespace samefeed::bindings

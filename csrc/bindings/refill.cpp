// Writing into the caller's own tensors, in one call from Python.
#include <algorithm>

#include "bindings/gil.h"
#include "bindings/orders.h"
#include "bindings/plans.h"

namespace samefeed::bindings {
namespace {

// An address, and the one past the last.
using Span = std::pair<uintptr_t, uintptr_t>;

// Whether it is a writable NumPy array in C order, and of no subclass.
bool is_plain_array(py::handle tensor) {
  using Numpy = py::detail::npy_api;
  constexpr int kFlags = Numpy::NPY_ARRAY_C_CONTIGUOUS_ | Numpy::NPY_ARRAY_WRITEABLE_;
  return Py_TYPE(tensor.ptr()) == Numpy::get().PyArray_Type_ &&
         py::detail::check_flags(tensor.ptr(), kFlags);
}

py::object taken(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::object call(py::handle function, py::handle argument) {
  return taken(
      or_sleep_through_exit([&] { return PyObject_CallOneArg(function.ptr(), argument.ptr()); }));
}

// Runs a plan into tensors of one type that plainly fit it. It says nothing of any others, which
// _feed/outputs.py looks at more closely.
class Refill {
 public:
  // A field's name, its dtype as NumPy's and as ours, its shape, and whether it is batched.
  using Described = std::tuple<py::object, py::object, py::object, std::vector<Py_intptr_t>, bool>;

  // `shortcut_for` is that of _targets/. NumPy's arrays need none, and are read here.
  Refill(const Plan& plan, std::vector<Described> fields, std::vector<Span> sources,
         py::object shortcut_for, py::object device, std::optional<cuda::Stream> stream)
      : plan_(plan),
        fields_(std::move(fields)),
        shortcut_for_(shortcut_for),
        device_(device),
        stream_(stream) {
    if (fields_.size() != plan.size()) throw py::value_error("one output is needed for each field");
    std::sort(sources.begin(), sources.end());
    for (const Span& source : sources) {
      if (!sources_.empty() && source.first < sources_.back().second) {
        sources_.back().second = larger(sources_.back().second, source.second);
      } else if (source.first != source.second) {
        sources_.push_back(source);
      }
    }
  }

  // The batch, or None if nothing was written.
  py::object run(const py::tuple& tuple, py::handle out) const {
    const size_t count = fields_.size();
    if (!PyDict_CheckExact(out.ptr()) || size_t(PyDict_GET_SIZE(out.ptr())) != count) {
      return py::none();
    }
    const Slot slot = to_slot(tuple);
    py::dict batch;  // holds the tensors while the GIL is released
    std::vector<void*> pointers(count);
    std::vector<Span> spans(count);
    py::handle kind;
    py::object shortcut;
    cuda::Stream current = 0;
    for (size_t f = 0; f < count; ++f) {
      const py::object& name = std::get<0>(fields_[f]);
      const py::handle tensor = PyDict_GetItem(out.ptr(), name.ptr());
      if (!tensor || (kind && !kind.is(py::type::handle_of(tensor)))) return py::none();
      batch[name] = tensor;
      if (!kind) {
        kind = py::type::handle_of(tensor);
        if (plan_.device() != nullptr || !is_plain_array(tensor))
          shortcut = call(shortcut_for_, kind);
      }
      pointers[f] = shortcut
                        ? tensor_data(call(item(shortcut, 0), tensor), fields_[f], slot, current)
                        : array_data(tensor, fields_[f], slot);
      const auto address = reinterpret_cast<uintptr_t>(pointers[f]);
      spans[f] = {address, address + plan_.output_bytes(f, slot.count)};
      if (address == 0 || lies_in_a_source(spans[f])) return py::none();
    }
    std::sort(spans.begin(), spans.end());
    for (size_t f = 1; f < count; ++f) {
      if (spans[f].first < spans[f - 1].second) return py::none();
    }
    run_plan(plan_, slot, pointers.data(), stream_.value_or(current));
    if (shortcut && !item(shortcut, 1).is_none())
      call(item(shortcut, 1), taken(PyDict_Values(batch.ptr())));
    return std::move(batch);
  }

 private:
  static py::handle item(py::handle tuple, size_t i) { return PyTuple_GET_ITEM(tuple.ptr(), i); }

  template <class SizeAt>
  static bool has_shape(const Described& field, const Slot& slot, size_t rank, SizeAt&& size_at) {
    const auto& [name, numpy_dtype, dtype, shape, batched] = field;
    if (rank != shape.size() + batched) return false;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (size_at(axis + batched) != shape[axis]) return false;
    }
    return !batched || uint64_t(size_at(0)) == slot.count;
  }

  // Null unless it fits, as for the next.
  static void* array_data(py::handle tensor, const Described& field, const Slot& slot) {
    if (!is_plain_array(tensor)) return nullptr;
    const auto* array = py::detail::array_proxy(tensor.ptr());
    const auto size_at = [&](size_t axis) { return array->dimensions[axis]; };
    const bool fits = array->descr == std::get<1>(field).ptr() &&
                      has_shape(field, slot, size_t(array->nd), size_at);
    return fits ? array->data : nullptr;
  }

  // From an `OutputView` of _targets/view.py, or None.
  void* tensor_data(const py::object& output, const Described& field, const Slot& slot,
                    cuda::Stream& stream) const {
    if (output.is_none()) return nullptr;
    const py::handle shape = item(output, 1);
    const auto size_at = [&](size_t axis) { return PyLong_AsSsize_t(item(shape, axis).ptr()); };
    const bool fits = item(output, 2).is(std::get<2>(field)) && item(output, 3).equal(device_) &&
                      has_shape(field, slot, size_t(PyTuple_GET_SIZE(shape.ptr())), size_at);
    if (!fits) return nullptr;
    if (plan_.device() != nullptr) stream = item(output, 4).cast<cuda::Stream>();
    return to_pointer(item(output, 0).cast<uintptr_t>());
  }

  bool lies_in_a_source(const Span& span) const {
    const auto ends_before = [&](const Span& source) { return source.second <= span.first; };
    const auto source = std::partition_point(sources_.begin(), sources_.end(), ends_before);
    return source != sources_.end() && source->first < span.second;
  }

  const Plan& plan_;
  std::vector<Described> fields_;
  std::vector<Span> sources_;  // sorted, and apart
  py::object shortcut_for_, device_;
  std::optional<cuda::Stream> stream_;
};

// Elements `start`... of one stream. Its plan is built with no wait. pybind11 would take ten times
// as long to turn None into a bare pointer.
void fill(Recipe recipe, uint64_t id, uint64_t seed, uint64_t start, uint64_t count,
          uintptr_t address, cuda::Stream stream, std::optional<cuda::Device*> device) {
  Order in_order{};
  in_order.key = expand_seed(seed);
  in_order.stages = 1;
  in_order.stage[0].stride = 1;
  Plan plan(in_order, device.value_or(nullptr), true);
  recipe.id = id;
  plan.add(FillField{recipe, 1, true}, recipe.stored);
  void* const output = to_pointer(address);
  run_plan(plan, Slot{start, count, 0, 0, nullptr}, &output, stream);
}

}  // namespace

void bind_refills(py::module_& module) {
  module.def("plain_array_address", [](py::handle tensor) {
    if (!is_plain_array(tensor)) return uintptr_t(0);
    return reinterpret_cast<uintptr_t>(py::detail::array_proxy(tensor.ptr())->data);
  });
  module.def("fill", &fill);
  py::class_<Refill>(module, "Refill")
      .def(py::init<const Plan&, std::vector<Refill::Described>, std::vector<Span>, py::object,
                    py::object, std::optional<cuda::Stream>>(),
           py::keep_alive<1, 2>())
      .def("run", &Refill::run);
}

}  // namespace samefeed::bindings

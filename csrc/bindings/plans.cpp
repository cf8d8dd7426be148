#include "bindings/plans.h"

#include <array>
#include <optional>

#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "bindings/orders.h"
#include "core/convert.h"
#include "cpu/float_mode.h"
#include "cpu/rows.h"
#include "memory/host_pool.h"
#include "plan/plan.h"
#include "plan/recipes.h"

namespace samefeed::bindings {
namespace {

// A `Node`, with the size, seed and draw of its permutation.
using NodeTuple = std::tuple<uint8_t, uint32_t, uint64_t, int64_t, uint64_t,
                             std::shared_ptr<RowTable>, std::array<uint64_t, 3>>;

std::vector<void*> to_pointers(const Plan& plan, const std::vector<uintptr_t>& addresses) {
  if (addresses.size() != plan.size()) throw py::value_error("one output is needed for each field");
  std::vector<void*> pointers;
  for (const uintptr_t address : addresses) pointers.push_back(to_pointer(address));
  return pointers;
}

NodeKind to_node_kind(uint8_t number) {
  switch (NodeKind(number)) {
    case NodeKind::kLeaf:
    case NodeKind::kStage:
    case NodeKind::kPasses:
    case NodeKind::kLookup:
    case NodeKind::kConcat:
    case NodeKind::kBranch:
    case NodeKind::kWindows:
      return NodeKind(number);
  }
  throw py::value_error("no node has this number");
}

// The caller keeps the tables.
void set_row_map(Plan& plan, const std::vector<NodeTuple>& given, uint64_t fanout) {
  std::vector<Node> nodes;
  for (const auto& [code, next, number, stride, count, table, keyed] : given) {
    const NodeKind kind = to_node_kind(code);
    const uint64_t id = kind == NodeKind::kPasses ? kMixId : kSplitId;
    nodes.push_back({kind, next, number, uint64_t(stride), count,
                     table ? table->on(plan.device()) : nullptr,
                     make_permutation(keyed[0], expand_seed(keyed[1]), id, keyed[2])});
  }
  plan.set_row_map(nodes, fanout);
}

void add_column(Plan& plan, uintptr_t data, int64_t row_stride, uint64_t row_elements,
                const AxisPairs& inner, uint32_t item_bytes, uint8_t swap_bytes, uint8_t from,
                uint8_t to, const std::vector<SegmentTuple>& leaves) {
  const Column column{static_cast<const char*>(to_pointer(data)),
                      row_stride,
                      row_elements,
                      nullptr,
                      0,
                      item_bytes,
                      swap_bytes,
                      to_dtype(from),
                      to_dtype(to),
                      nullptr};
  plan.add(column, to_axes(inner), to_segments(leaves, data));
}

// For leaves that the gather cannot read: the leaf and the row of each of a batch's leaf rows.
py::array_t<uint64_t> locate(const Plan& plan, const py::tuple& slot) {
  if (plan.device() != nullptr || plan.row_map().nodes == nullptr) {
    throw py::value_error("only a host plan with a row map locates rows");
  }
  Selection selection;
  plan.order().select(to_slot(slot), selection);
  const uint64_t count = selection.count * plan.row_map().fanout;
  py::array_t<uint64_t> found({py::ssize_t(2), py::ssize_t(count)});
  uint64_t* const out = found.mutable_data();
  cpu::for_runs(selection, plan.row_map(), 0, count, [&](uint64_t i, const Location& location) {
    for (uint64_t r = 0; r < location.run; ++r) {
      out[i + r] = location.leaf;
      out[count + i + r] = location.row + r;
    }
  });
  return found;
}

// A host plan that allocates its own NumPy arrays, so that a batch is one call from Python.
class ArrayMaker {
 public:
  using Described = std::tuple<py::object, py::dtype, std::vector<Py_intptr_t>, bool>;

  ArrayMaker(const Plan& plan, const std::vector<Described>& outputs) : plan_(plan) {
    if (outputs.size() != plan.size()) throw py::value_error("one output is needed for each field");
    for (auto [name, dtype, shape, batched] : outputs) {
      if (batched) shape.insert(shape.begin(), 0);
      outputs_.push_back({name, dtype, shape, batched});
    }
  }

  py::dict make(const py::tuple& tuple) {
    const Slot slot = to_slot(tuple);
    py::dict batch;
    std::vector<void*> pointers(outputs_.size());
    for (size_t f = 0; f < outputs_.size(); ++f) {
      Output& output = outputs_[f];
      if (output.batched) output.shape[0] = Py_intptr_t(slot.count);
      const size_t bytes = plan_.output_bytes(f, slot.count);
      const py::object array = new_array(output.dtype, output.shape, bytes);
      pointers[f] = py::detail::array_proxy(array.ptr())->data;
      batch[outputs_[f].name] = array;
    }
    run_plan(plan_, slot, pointers.data(), 0);
    return batch;
  }

 private:
  struct Output {
    py::object name;
    py::dtype dtype;
    std::vector<Py_intptr_t> shape;  // the batch axis is set per call, under the GIL
    bool batched;
  };

  const Plan& plan_;
  std::vector<Output> outputs_;
};

recipes::Argument to_argument(py::handle given) {
  if (py::isinstance<py::float_>(given)) return given.cast<double>();
  if (!py::isinstance<py::array>(given)) return given.cast<uint64_t>();
  const auto array = py::reinterpret_borrow<py::array>(given);
  return recipes::Elements{array.data(), uint64_t(array.size())};
}

void bind_recipes(py::module_& module) {
  py::class_<Recipe>(module, "Recipe");
  for (const auto& [name, preparer] : recipes::preparers()) {
    const auto prepare = [preparer = preparer](uint8_t dtype, const py::args& given) {
      const cpu::DefaultFloatMode mode;
      std::vector<recipes::Argument> arguments;
      for (const py::handle each : given) arguments.push_back(to_argument(each));
      return preparer(to_dtype(dtype), arguments);
    };
    module.def(name.c_str(), prepare, py::keep_alive<0, 2>());
  }
  module.def("convert", [](const py::array& in, uint8_t from, py::array& out, uint8_t to) {
    const cpu::DefaultFloatMode mode;
    cpu::kernels().convert(to_dtype(from), to_dtype(to), in.data(), size_t(in.size()),
                           out.mutable_data());
  });
}

}  // namespace

std::vector<Axis> to_axes(const AxisPairs& inner) {
  std::vector<Axis> axes;
  for (const auto& [size, stride] : inner) axes.push_back({size, stride});
  return axes;
}

std::vector<ColumnSegment> to_segments(const std::vector<SegmentTuple>& leaves, uintptr_t data) {
  std::vector<ColumnSegment> segments(leaves.size());
  for (size_t leaf = 0; leaf < leaves.size(); ++leaf) {
    if (!leaves[leaf]) continue;
    const auto [address, stride, within_stride] = *leaves[leaf];
    segments[leaf] = {int64_t(address - data), stride, within_stride, true};
  }
  return segments;
}

void run_plan(const Plan& plan, const Slot& slot, void* const* outputs, cuda::Stream stream) {
  size_t bytes = 0;
  for (size_t f = 0; f < plan.size(); ++f) bytes += plan.output_bytes(f, slot.count);
  const bool on_host = plan.device() == nullptr;
  if (on_host && bytes < kGilBytes) return plan.run(slot, outputs, stream);
  WithoutGil released;
  if (!on_host || bytes <= Plan::kSliceBytes) return plan.run(slot, outputs, stream);
  plan.run_in_slices(slot, outputs, [&] { released.check_signals(); });
}

// Through NumPy's C API: py::array's constructor would add half again to a small batch's cost.
py::object new_array(const py::dtype& dtype, const std::vector<Py_intptr_t>& shape, size_t bytes) {
  const auto& numpy = py::detail::npy_api::get();
  py::object base;
  void* data = nullptr;
  if (bytes >= host_pool::kMinBytes) {
    Memory memory{host_pool::allocate(bytes)};
    data = memory.block.get();
    base = py::cast(std::move(memory));
  }
  auto array = py::reinterpret_steal<py::object>(numpy.PyArray_NewFromDescr_(
      numpy.PyArray_Type_, dtype.inc_ref().ptr(), int(shape.size()), shape.data(), nullptr, data,
      data ? py::detail::npy_api::NPY_ARRAY_WRITEABLE_ : 0, nullptr));
  if (!array) throw py::error_already_set();
  if (base) numpy.PyArray_SetBaseObject_(array.ptr(), base.release().ptr());
  return array;
}

void bind_plans(py::module_& module) {
  bind_recipes(module);
  py::class_<Plan>(module, "Plan")
      .def(py::init([](const BoundOrder& order, cuda::Device* device, bool once) {
             return std::make_unique<Plan>(order.on(device), device, once);
           }),
           py::arg("order"), py::arg("gpu"), py::arg("once") = false, py::keep_alive<1, 2>())
      .def("track_launches",
           [](Plan& plan) {
             if (plan.device() == nullptr) throw py::value_error("only a device plan has launches");
             return plan.track_launches();
           })
      .def("add_fill",
           [](Plan& plan, Recipe recipe, uint64_t id, uint64_t row_elements, bool batched,
              uint8_t stored) {
             recipe.id = id;
             plan.add(FillField{recipe, row_elements, batched}, to_dtype(stored));
           })
      .def("add_column", &add_column, py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
           py::arg(), py::arg(), py::arg(), py::arg("segments") = py::list())
      .def("set_row_map", &set_row_map)
      .def("locate", &locate)
      .def("run",
           [](const Plan& plan, const py::tuple& slot, const std::vector<uintptr_t>& outputs,
              cuda::Stream stream) {
             run_plan(plan, to_slot(slot), to_pointers(plan, outputs).data(), stream);
           })
      .def("record",
           [](const Plan& plan, const py::tuple& next, const std::array<uint64_t, 4>& pace,
              const std::vector<uintptr_t>& outputs, cuda::Stream stream) {
             if (plan.device() == nullptr)
               throw py::value_error("only a device plan can be recorded");
             const Progress progress{to_slot(next), pace[0], pace[1], pace[2], pace[3]};
             return plan.record(progress, to_pointers(plan, outputs).data(), stream);
           });

  py::class_<ArrayMaker>(module, "ArrayMaker")
      .def(py::init<const Plan&, const std::vector<ArrayMaker::Described>&>(),
           py::keep_alive<1, 2>())
      .def("make", &ArrayMaker::make);
}

}  // namespace samefeed::bindings

#include <array>

#include "bindings/gil.h"
#include "bindings/orders.h"
#include "bindings/plans.h"
#include "plan/ragged_plan.h"

namespace samefeed::bindings {
namespace {

// Its first row, its items, its offsets on the host and where the plan runs, and `wide`.
using PieceTuple = std::tuple<uint64_t, uint64_t, uintptr_t, uintptr_t, bool>;
// From `row_layout` of _sources/columns.py.
using LayoutTuple = std::tuple<uint64_t, AxisPairs, uint32_t, uint8_t, uint8_t, uint8_t>;

size_t add_source(RaggedPlan& plan, const std::vector<PieceTuple>& given,
                  std::vector<uint64_t> leaf_starts) {
  std::vector<RaggedPiece> on_host, pieces;
  for (const auto& [first_row, items, host_offsets, offsets, wide] : given) {
    on_host.push_back({first_row, items, to_pointer(host_offsets), wide});
    pieces.push_back({first_row, items, to_pointer(offsets), wide});
  }
  return plan.add_source(std::move(on_host), pieces, std::move(leaf_starts));
}

void add_field(RaggedPlan& plan, size_t source, const std::array<uint64_t, 4>& form,
               uint64_t padding, uint64_t max_count, uintptr_t data, const LayoutTuple& items,
               const std::vector<SegmentTuple>& pieces) {
  const auto [part, layout, length, multiple] = form;
  if (part > uint64_t(RaggedPart::kOffsets) || layout > uint64_t(RaggedLayout::kPack)) {
    throw py::value_error("no part or layout has this number");
  }
  const auto& [row_elements, inner, item_bytes, swap_bytes, from, to] = items;
  RaggedField field{};
  field.items.data = static_cast<const char*>(to_pointer(data));
  field.items.row_elements = row_elements;
  field.items.item_bytes = item_bytes;
  field.items.swap_bytes = swap_bytes;
  field.items.from = to_dtype(from);
  field.items.to = to_dtype(to);
  field.part = RaggedPart(part);
  field.layout = RaggedLayout(layout);
  field.padding = padding;
  plan.add_field({field, source, length, multiple, max_count}, to_axes(inner),
                 to_segments(pieces, data));
}

// Names a plan's outputs. On the host it also allocates them, so a batch is one call from Python.
class RaggedMaker {
 public:
  // A name, a dtype, an item's shape, and the plan's outputs that write it: one for each layout.
  using Described =
      std::tuple<py::object, py::dtype, std::vector<Py_intptr_t>, std::vector<size_t>>;

  RaggedMaker(const RaggedPlan& plan, std::vector<Described> tensors)
      : plan_(plan), tensors_(std::move(tensors)) {}

  py::dict shapes(const py::tuple& tuple) const {
    const Slot slot = to_slot(tuple);
    const RaggedPlan::Measures measures = plan_.measure(slot);
    py::dict shapes;
    std::vector<Py_intptr_t> shape;
    for (const Described& tensor : tensors_) {
      find_shape(tensor, slot, measures, shape);
      shapes[std::get<0>(tensor)] = py::tuple(py::cast(shape));
    }
    return shapes;
  }

  py::dict make(const py::tuple& tuple) const {
    const Slot slot = to_slot(tuple);
    const RaggedPlan::Measures measures = plan_.measure(slot);
    py::dict batch;
    std::vector<void*> pointers(plan_.outputs());
    std::vector<Py_intptr_t> shape;
    size_t all_bytes = 0;
    for (const Described& tensor : tensors_) {
      const auto& [name, dtype, item_shape, writers] = tensor;
      find_shape(tensor, slot, measures, shape);
      size_t bytes = size_t(dtype.itemsize());
      for (const Py_intptr_t size : shape) {
        if (__builtin_mul_overflow(bytes, size_t(size), &bytes)) throw std::bad_alloc();
      }
      const py::object array = new_array(dtype, shape, bytes);
      for (const size_t f : writers) pointers.at(f) = py::detail::array_proxy(array.ptr())->data;
      batch[name] = array;
      all_bytes += bytes;
    }
    if (all_bytes < kGilBytes) {
      plan_.write(slot, measures, pointers.data(), 0);
    } else {
      WithoutGil released;
      plan_.write(slot, measures, pointers.data(), 0, [&] { released.check_signals(); });
    }
    return batch;
  }

  void run(const py::tuple& tuple, const py::object& outputs, cuda::Stream stream) const {
    const Slot slot = to_slot(tuple);
    const std::vector<void*> pointers = pointers_of(outputs);
    WithoutGil released;
    plan_.write(slot, plan_.measure(slot), pointers.data(), stream,
                [&] { released.check_signals(); });
  }

  std::shared_ptr<cuda::Replay> record(const py::tuple& next, const std::array<uint64_t, 4>& pace,
                                       const py::object& outputs, cuda::Stream stream) const {
    if (plan_.device() == nullptr) throw py::value_error("only a device plan can be recorded");
    const Progress progress{to_slot(next), pace[0], pace[1], pace[2], pace[3]};
    return plan_.record_padded(progress, pointers_of(outputs).data(), stream);
  }

 private:
  void find_shape(const Described& tensor, const Slot& slot, const RaggedPlan::Measures& measures,
                  std::vector<Py_intptr_t>& shape) const {
    const auto& [name, dtype, item_shape, writers] = tensor;
    uint64_t axes[2];
    const size_t leading = plan_.leading_axes(writers.at(0), slot.count, measures, axes);
    shape.clear();
    shape.reserve(2 + item_shape.size());
    for (size_t a = 0; a < leading; ++a) shape.push_back(Py_intptr_t(axes[a]));
    for (const Py_intptr_t size : item_shape) shape.push_back(size);
  }

  // From a mapping of names to addresses.
  std::vector<void*> pointers_of(const py::object& outputs) const {
    std::vector<void*> pointers(plan_.outputs());
    for (const auto& [name, dtype, item_shape, writers] : tensors_) {
      for (const size_t f : writers) pointers.at(f) = to_pointer(outputs[name].cast<uintptr_t>());
    }
    return pointers;
  }

  const RaggedPlan& plan_;
  std::vector<Described> tensors_;
};

}  // namespace

void bind_ragged(py::module_& module) {
  py::class_<RaggedPlan, Plan>(module, "RaggedPlan")
      .def(py::init([](const BoundOrder& order, cuda::Device* device, const Plan* host) {
             return std::make_unique<RaggedPlan>(order.on(device), device, host);
           }),
           py::keep_alive<1, 2>(), py::keep_alive<1, 4>())
      .def("add_source", &add_source)
      .def("add_field", &add_field);

  py::class_<RaggedMaker>(module, "RaggedMaker")
      .def(py::init<const RaggedPlan&, std::vector<RaggedMaker::Described>>(),
           py::keep_alive<1, 2>())
      .def("shapes", &RaggedMaker::shapes)
      .def("make", &RaggedMaker::make)
      .def("run", &RaggedMaker::run)
      .def("record", &RaggedMaker::record);
}

}  // namespace samefeed::bindings

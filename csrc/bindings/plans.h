// What the bindings of plans share.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <optional>

#include "bindings/bindings.h"
#include "plan/plan.h"

namespace samefeed::bindings {

// Below this much output, giving up the GIL costs more than the work.
constexpr size_t kGilBytes = 128 << 10;

// Sizes and strides, innermost first.
using AxisPairs = std::vector<std::pair<uint64_t, int64_t>>;
// A leaf's address, and its two strides.
using SegmentTuple = std::optional<std::tuple<uintptr_t, int64_t, int64_t>>;

std::vector<Axis> to_axes(const AxisPairs& inner);
std::vector<ColumnSegment> to_segments(const std::vector<SegmentTuple>& leaves, uintptr_t data);
// Releases the GIL unless the work is small, and looks for Ctrl-C if it is long.
void run_plan(const Plan& plan, const Slot& slot, void* const* outputs, cuda::Stream stream);
// Not yet written to. A large one comes from the host's pool.
py::object new_array(const py::dtype& dtype, const std::vector<Py_intptr_t>& shape, size_t bytes);

}  // namespace samefeed::bindings

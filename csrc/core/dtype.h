// Element types by number, and the step from a number to its format.
#pragma once

#include "core/formats.h"

namespace samefeed {

// The order is that of the table in _dtypes.py.
enum class DType : uint8_t {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat32,
  kFloat64,
};

SF_INLINE constexpr bool is_float(DType dtype) { return dtype >= DType::kFloat16; }

// Calls `visitor(Format{})`.
template <class Visitor>
SF_INLINE auto visit_narrow(DType dtype, Visitor&& visitor) {
  switch (dtype) {
    case DType::kFloat16:
      return visitor(Float16{});
    case DType::kBFloat16:
      return visitor(BFloat16{});
    case DType::kFloat8E4M3:
      return visitor(Float8E4M3{});
    default:
      return visitor(Float8E5M2{});
  }
}

template <class Visitor>
SF_INLINE auto visit_dtype(DType dtype, Visitor&& visitor) {
  switch (dtype) {
    case DType::kBool:
      return visitor(Bool{});
    case DType::kInt8:
      return visitor(Native<int8_t>{});
    case DType::kInt16:
      return visitor(Native<int16_t>{});
    case DType::kInt32:
      return visitor(Native<int32_t>{});
    case DType::kInt64:
      return visitor(Native<int64_t>{});
    case DType::kUInt8:
      return visitor(Native<uint8_t>{});
    case DType::kUInt16:
      return visitor(Native<uint16_t>{});
    case DType::kUInt32:
      return visitor(Native<uint32_t>{});
    case DType::kUInt64:
      return visitor(Native<uint64_t>{});
    case DType::kFloat32:
      return visitor(Native<float>{});
    case DType::kFloat64:
      return visitor(Native<double>{});
    default:
      return visit_narrow(dtype, visitor);
  }
}

// For work that only needs an element's size: calls `visitor` with an unsigned format that wide.
// Widths below `kLeast` cannot occur, so no code is made for them.
template <int kLeast = 1, class Visitor>
SF_INLINE auto visit_width(unsigned bytes, Visitor&& visitor) {
  if constexpr (kLeast <= 1) {
    if (bytes == 1) return visitor(Native<uint8_t>{});
  }
  if constexpr (kLeast <= 2) {
    if (bytes == 2) return visitor(Native<uint16_t>{});
  }
  if constexpr (kLeast <= 4) {
    if (bytes == 4) return visitor(Native<uint32_t>{});
  }
  return visitor(Native<uint64_t>{});
}

SF_INLINE constexpr unsigned item_size(DType dtype) {
  return 0x841122842184211u >> 4 * unsigned(dtype) & 15;  // a hex digit each, bool last
}

}  // namespace samefeed

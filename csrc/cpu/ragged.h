// Ragged rows, padded or packed into a batch in host memory.
#pragma once

#include <functional>

#include "core/ragged.h"

namespace samefeed::cpu {

// Writes one field of a batch of `count` rows, whose items are `spans`.
// It calls `between` after rows of about `slice_bytes`, which may throw, to stop.
void gather_ragged(const RaggedField& field, const Span* spans, uint64_t count, char* out,
                   size_t slice_bytes, const std::function<void()>& between);

}  // namespace samefeed::cpu

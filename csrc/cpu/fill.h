// Random fields in host memory.
#pragma once

#include "core/order.h"
#include "core/recipe.h"

namespace samefeed::cpu {

// Writes the selected rows of each field to its output, which may have any alignment.
void fill(const Key& key, const FillField* fields, size_t count, const Selection& selection,
          void* const* outputs);

}  // namespace samefeed::cpu

// Prepares distributions for the kernels. The caller has checked the arguments against the dtype.
#pragma once

#include <optional>

#include "core/recipe.h"

namespace samefeed::recipes {

// Empty if the dtype has no value in [low, high).
std::optional<Recipe> uniform(DType dtype, double low, double high);
Recipe normal(DType dtype, double mean, double deviation);
// `low` is in two's complement, and `span` is high - low.
Recipe integers(DType dtype, uint64_t low, uint64_t span);
Recipe bernoulli(DType dtype, double probability);
Recipe prefix(DType dtype, uint64_t low, uint64_t high, uint64_t width);
// The recipe points to `elements`, unless there is only one.
Recipe constant(DType dtype, const void* elements, uint64_t period);

// The same values, converted. A pattern's elements are left for the caller to convert.
Recipe stored_as(Recipe recipe, DType stored);

}  // namespace samefeed::recipes

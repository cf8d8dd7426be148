#include "plan/recipes.h"

#include <cfloat>

#include "core/convert.h"

namespace samefeed::recipes {
namespace {

uint64_t from_real(double value, DType dtype) { return convert_to(dtype, value); }

double to_real(uint64_t bits, DType dtype) {
  return bit_cast<double>(convert_element(bits, dtype, DType::kFloat64));
}

uint64_t repeated(uint64_t element, DType dtype) {
  for (unsigned bits = 8 * item_size(dtype); bits < 64; bits *= 2) element |= element << bits;
  return element;
}

uint64_t one_of(uint64_t word, DType dtype) { return word >> (64 - 8 * item_size(dtype)); }

// The dtype's next value above (+1) or below (-1) one of its own.
double neighbour(double value, DType dtype, int direction) {
  const bool negative = value == 0 ? direction < 0 : value < 0;
  const int64_t outward = negative ? -direction : direction;
  const double magnitude = to_real(from_real(fabs(value), dtype) + uint64_t(outward), dtype);
  return negative ? -magnitude : magnitude;
}

double largest(DType dtype) {
  const double ceiling = to_real(from_real(HUGE_VAL, dtype), dtype);
  return std::isinf(ceiling) ? neighbour(ceiling, dtype, -1) : ceiling;
}

Recipe blank(Kind kind, DType dtype, unsigned draw_bytes) {
  Recipe recipe{};
  recipe.kind = kind;
  recipe.made = recipe.stored = dtype;
  recipe.draw_bytes = uint8_t(draw_bytes);
  return recipe;
}

Recipe scalar(DType dtype, uint64_t bits) {
  Recipe recipe = blank(Kind::kScalar, dtype, 0);
  recipe.scalar = repeated(bits, dtype);
  return recipe;
}

Recipe scaled(Recipe recipe, double offset, double scale, double least, double most) {
  offset += 0.0;  // -0 becomes +0
  scale += 0.0;
  if (least == 0) least = -0.0;  // as `clamp` needs
  if (most == 0) most = 0.0;
  if (recipe.made == DType::kFloat64) {
    recipe.doubles = {offset, scale, least, most};
  } else {
    recipe.floats = {float(offset), float(scale), float(least), float(most)};
  }
  return recipe;
}

Recipe whole_numbers(DType dtype, uint64_t low, uint64_t span) {
  const uint64_t count = span + 1;
  if (count & span) {
    Recipe recipe = blank(Kind::kIntegers, dtype, span >> 16 == 0 ? 4 : span >> 48 == 0 ? 8 : 16);
    recipe.range = {low, count, 0};
    return recipe;
  }
  const unsigned bits = unsigned(__builtin_popcountll(span));
  Recipe recipe = blank(Kind::kPowerOfTwo, dtype,
                        bits <= 8    ? 1
                        : bits <= 16 ? 2
                        : bits <= 32 ? 4
                                     : 8);
  recipe.range = {low, count, 8 * recipe.draw_bytes - bits};
  return recipe;
}

}  // namespace

std::optional<Recipe> uniform(DType dtype, double low, double high) {
  if (low == high) return scalar(dtype, from_real(low, dtype));
  double least = to_real(from_real(low, dtype), dtype);
  double most = to_real(from_real(high, dtype), dtype);
  if (least < low) least = neighbour(least, dtype, +1);
  if (most >= high) most = neighbour(most, dtype, -1);
  if (!(least <= most)) return std::nullopt;
  const Recipe recipe = blank(Kind::kUniform, dtype, larger(item_size(dtype), 2u));
  return scaled(recipe, low, high / 2 - low / 2, least, most);
}

Recipe normal(DType dtype, double mean, double deviation) {
  const Recipe recipe = blank(Kind::kNormal, dtype, larger(item_size(dtype), 4u));
  return scaled(recipe, mean, deviation, -largest(dtype), largest(dtype));
}

Recipe integers(DType dtype, uint64_t low, uint64_t span) {
  if (span == 0) {
    return scalar(dtype,
                  is_float(dtype) ? convert_to(dtype, int64_t(low)) : convert_to(dtype, low));
  }
  const DType wide = dtype == DType::kFloat64 ? DType::kInt64 : DType::kInt32;
  Recipe recipe = whole_numbers(is_float(dtype) ? wide : dtype, low, span);
  recipe.stored = dtype;
  return recipe;
}

Recipe bernoulli(DType dtype, double probability) {
  const bool narrow = std::floor(probability * 256) == probability * 256;
  const double outcomes = narrow ? 0x1p8 : 0x1p32;
  const double threshold = std::nearbyint(probability * outcomes);
  if (threshold == outcomes) return scalar(dtype, from_real(1, dtype));
  Recipe recipe = blank(Kind::kBernoulli, dtype, narrow ? 1 : 4);
  recipe.coin = {uint32_t(threshold), from_real(1, dtype)};
  return recipe;
}

Recipe prefix(DType dtype, uint64_t low, uint64_t high, uint64_t width) {
  const Recipe lengths = whole_numbers(DType::kUInt64, low, high - low);
  Recipe recipe = blank(Kind::kPrefix, dtype, lengths.draw_bytes);
  recipe.mask = {lengths.range, width, repeated(from_real(1, dtype), dtype)};
  return recipe;
}

Recipe constant(DType dtype, const void* elements, uint64_t period) {
  if (period <= 1) {
    uint64_t bits = 0;
    if (period == 1) memcpy(&bits, elements, item_size(dtype));
    return scalar(dtype, bits);
  }
  Recipe recipe = blank(Kind::kPattern, dtype, 0);
  recipe.pattern = {elements, period};
  return recipe;
}

Recipe stored_as(Recipe recipe, DType stored) {
  const DType own = recipe.stored;
  const uint64_t one = from_real(1, stored);
  recipe.stored = stored;
  switch (recipe.kind) {
    case Kind::kBernoulli:
      recipe.coin.one = one;
      break;
    case Kind::kPrefix:
      recipe.mask.one = repeated(one, stored);
      break;
    case Kind::kScalar:
      recipe.scalar = repeated(convert_element(one_of(recipe.scalar, own), own, stored), stored);
      break;
    case Kind::kPattern:
      break;
    default:  // converted as it is made
      recipe.through_double = is_float(own) && !is_float(recipe.made) && !is_float(stored);
      if (recipe.through_double) recipe.made = DType::kInt64;
      return recipe;
  }
  recipe.made = stored;
  return recipe;
}

}  // namespace samefeed::recipes

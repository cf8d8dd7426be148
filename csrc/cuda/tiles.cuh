// How a gather's output is cut up: into units, which one store writes, and tiles of them for warps.
#pragma once

#include "cuda/warp.cuh"

namespace samefeed::cuda {

constexpr unsigned kInFlight = 4;  // units that a thread loads before its first store
constexpr unsigned kTurnUnits = kWarp * kInFlight;
constexpr unsigned kMaxTileUnits = 4 * kTurnUnits;
constexpr unsigned kPacked = 4;  // elements in a packed unit
constexpr unsigned kMaxStridedRank = 3;

// A shifted row's cells are read as aligned words, which reach up to this far beyond them.
constexpr unsigned kOverreach = 3;
// So it leaves a margin at each end. The first also goes on to where the output is aligned.
constexpr unsigned kMinMarginBytes = 2 * kOverreach + kBlockBytes - 1;

enum class Move : uint8_t {
  kCopy,         // dense rows, in units as wide as their alignment
  kShiftedCopy,  // dense rows that are poorly aligned, in aligned 16-byte cells of the output
  kConvert,      // dense rows, between the common dtypes
  kStrided,      // copied, or converted between those
  kGeneral,
};

SF_INLINE bool is_model_float(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

// Whether strided elements are worth packing. Rounding floats takes longer than finding them.
SF_INLINE constexpr bool packs_strided(unsigned item_bytes, bool converts) {
  return item_bytes <= (converts ? 1 : 4);
}

// For 1, 2, 4, 8 and 16.
SF_INLINE unsigned log2_of(unsigned bytes) { return bytes / 2 - bytes / 8 - bytes / 16 * 2; }

// What a column's axes mean for its tiling.
struct Strides {
  uint64_t line;     // elements on the innermost axis
  unsigned offsets;  // all strides, or-ed together
  bool fit;          // whether 32 bits hold each element's number in its row, and its offset

  // The axes lie on the device. For the size of the grid, the host may assume the best of them.
  static Strides at_best(const Column& column) { return {column.row_elements, 0, true}; }

  static SF_DEVICE Strides of(const Column& column) {
    if (column.rank == 0) return {0, 0, true};
    uint64_t reach = 0;
    unsigned offsets = 0;
    SF_NO_UNROLL
    for (unsigned a = 0; a < column.rank; ++a) {
      const Axis axis = column.axes[a];
      reach += (axis.size - 1) * larger(axis.stride, -axis.stride);
      offsets |= unsigned(axis.stride);
    }
    return {column.axes[0].size, offsets, (reach | column.row_elements) >> 31 == 0};
  }
};

// Which loop moves a column.
struct Method {
  Move move;
  bool packed;           // whether a unit that is converted or strided has `kPacked` elements
  uint8_t unit_bytes;    // of a copy
  uint8_t margin_bytes;  // of a shifted row
};

struct Tiling {
  Method method = {Move::kGeneral, false, 0, 0};
  uint64_t row_units, units;

  SF_INLINE Tiling(const Column& column, const Strides& strides, const Extent& extent,
                   const RowMap& map, const char* out) {
    // Consecutive dense rows are one long row.
    const bool joined = extent.consecutive && column.dense() && map.nodes == nullptr;
    const uint64_t elements = (joined ? extent.count : 1) * column.row_elements;
    const uint64_t read_at = joined ? reinterpret_cast<uintptr_t>(column.row(extent.first))
                                    : reinterpret_cast<uintptr_t>(column.data) | column.row_stride;
    const unsigned written_at = unsigned(reinterpret_cast<uintptr_t>(out));
    row_units = elements;
    if (column.verbatim()) {
      plan_copy(elements * column.item_bytes, unsigned(read_at) | written_at);
    } else if (has_loop(column) && strides.fit &&
               is_aligned(read_at | strides.offsets, column.item_bytes) &&
               is_aligned(written_at, column.out_item_bytes())) {
      const bool dense = column.rank == 0;
      const bool packs =
          dense
              ? elements % kPacked == 0 && is_aligned(read_at, kPacked * column.item_bytes)
              : strides.line % kPacked == 0 && packs_strided(column.item_bytes, column.converts());
      method.move = dense ? Move::kConvert : Move::kStrided;
      method.packed = packs && is_aligned(written_at, kPacked * column.out_item_bytes());
      if (method.packed) row_units = elements / kPacked;
    }
    units = row_units * (joined ? 1 : extent.count * map.fanout);
  }

  // A lane finds one row, so a tile has no more rows than a warp has lanes.
  SF_INLINE unsigned tile_units(unsigned wanted) const {
    static_assert(kMaxTileUnits <= kWarp * kWarp);  // so also if it cuts a row at each end
    return row_units <= wanted / kWarp ? unsigned(row_units) * kWarp : wanted;
  }

  // How many blocks it could keep busy.
  uint64_t turns() const {
    return units == 0 ? 0 : ceil_div(units, kWarps * tile_units(kTurnUnits));
  }

  // Longer tiles find rows less often, but each warp should get several, so that all end together.
  SF_DEVICE unsigned tile_units_for(unsigned warps) const {
    constexpr unsigned kMinTiles = 4;
    unsigned wanted = kMaxTileUnits;
    SF_NO_UNROLL
    while (wanted > kTurnUnits && units < uint64_t(warps) * (kMinTiles * wanted)) wanted /= 2;
    return tile_units(wanted);
  }

 private:
  static SF_INLINE bool is_aligned(uint64_t offsets, unsigned bytes) {
    return (unsigned(offsets) & (bytes - 1)) == 0;
  }

  // For a column that is not copied verbatim.
  static SF_INLINE bool has_loop(const Column& column) {
    if (column.rank > kMaxStridedRank) return false;
    const unsigned bytes = column.item_bytes;
    if (!column.converts()) return column.rank != 0 && bytes <= 8 && (bytes & (bytes - 1)) == 0;
    return is_model_float(column.to) &&
           (is_model_float(column.from) || column.from == DType::kUInt8);
  }

  SF_INLINE void plan_copy(uint64_t bytes, unsigned addresses) {
    // Shifting pays once a row has many more units than its margins have bytes.
    constexpr unsigned kMinShiftedUnits = 64;
    const unsigned offsets = addresses | unsigned(bytes) | kBlockBytes;
    const unsigned unit_bytes = offsets & (0 - offsets);
    method.move = Move::kCopy;
    method.unit_bytes = uint8_t(unit_bytes);
    row_units = bytes >> log2_of(unit_bytes);  // a GPU has no instruction to divide
    if (unit_bytes >= 8 || row_units < kMinShiftedUnits) return;
    method.move = Move::kShiftedCopy;
    row_units = (bytes - kMinMarginBytes) / kBlockBytes;
    method.margin_bytes = uint8_t(bytes - row_units * kBlockBytes);
  }
};

// Divides by multiplying.
struct Divisor {
  uint32_t value, negated, inverse;

  SF_DEVICE explicit Divisor(uint32_t value)
      : value(value), negated(opaque(0 - value)), inverse(0xffffffffu / value) {}

  SF_DEVICE uint32_t quotient_of(uint32_t n) const {
    const uint32_t rough = mul_high(n, inverse);  // at most 1 too small
    return rough + (n + rough * negated >= value);
  }
};

// Consecutive units of the output, for one warp. Lane `r` finds the tile's row `r`.
struct Tile {
  uint64_t first, row_units, first_row;
  uint64_t skipped;  // units of the first row that lie before the tile
  unsigned count;
  int64_t own_row = 0;   // in bytes from the column's `data`
  uint32_t present = 0;  // a bit for each row, unless another column writes it

  SF_DEVICE Tile(uint64_t first, unsigned count, uint64_t row_units)
      : first(first),
        row_units(row_units),
        first_row(first / row_units),
        skipped(first - first_row * row_units),
        count(count) {}

  SF_DEVICE bool has_row(unsigned r) const { return r * row_units < skipped + count; }
  SF_DEVICE bool writes_row(unsigned r) const { return present >> r & 1; }
};

// Which of a tile's rows a unit is in. A row longer than any tile counts as one that just fills it,
// so all numbers are small, and a fixed-point product is exact.
struct TileRows {
  static constexpr unsigned kPoint = 21;
  static_assert(2 * kMaxTileUnits * kMaxTileUnits <= 1 << kPoint);
  uint32_t per_unit, at_first;

  SF_DEVICE explicit TileRows(const Tile& tile) {
    const uint32_t row_units = uint32_t(smaller<uint64_t>(tile.row_units, kMaxTileUnits));
    const uint32_t left = uint32_t(smaller<uint64_t>(tile.row_units - tile.skipped, row_units));
    per_unit = ((1 << kPoint) + row_units - 1) / row_units;
    at_first = (row_units - left) * per_unit;
  }

  SF_DEVICE unsigned row_of(unsigned unit) const { return (at_first + unit * per_unit) >> kPoint; }
};

}  // namespace samefeed::cuda

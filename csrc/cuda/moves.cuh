// The gather kernel's loops: each moves a tile, with neighbouring lanes on neighbouring units.
#pragma once

#include "core/convert.h"
#include "cuda/tiles.cuh"
#include "cuda/vectors.cuh"

namespace samefeed::cuda {

// Where a unit is read, how many bytes into the output it goes, and in which of the tile's rows.
template <class Offset>
struct Route {
  const char* from;
  Offset to;
  unsigned row;
};

// For units 0 to `count`: `find(unit)` gives a `Route`, `load` reads its `from`, and `change` turns
// that into what is stored. All lanes call `find` together.
template <unsigned kUnits = kInFlight, class Find, class Load, class Change>
SF_DEVICE void move_units(const Tile& tile, unsigned count, char* out, Find&& find, Load&& load,
                          Change&& change) {
  using In = decltype(load(nullptr));
  using Out = decltype(change(In{}));
  count = uniform(count);
  SF_NO_UNROLL
  for (unsigned done = 0; done < count; done += kUnits * kWarp) {
    converge();
    In units[kUnits];
    decltype(find(0).to) to[kUnits];
    bool wanted[kUnits];
    SF_UNROLL
    for (unsigned u = 0; u < kUnits; ++u) {
      const unsigned unit = done + u * kWarp + lane_in_warp();
      // Lanes beyond the end load the last unit again, so that no load needs a condition.
      const auto route = find(smaller(unit, count - 1));
      units[u] = load(route.from);
      to[u] = route.to;
      wanted[u] = (unit < count) & tile.writes_row(route.row);
    }
    SF_UNROLL
    for (unsigned u = 0; u < kUnits; ++u) {
      const Out unit = change(units[u]);
      if (wanted[u]) *reinterpret_cast<Out*>(out + to[u]) = unit;
    }
  }
}

template <class Unit>
struct Load {
  SF_DEVICE Unit operator()(const char* from) const { return *reinterpret_cast<const Unit*>(from); }
};

struct Unchanged {
  template <class Unit>
  SF_DEVICE Unit operator()(const Unit& unit) const {
    return unit;
  }
};

// `kCount` elements that one access moves.
template <class Format, unsigned kCount>
struct alignas(kCount * sizeof(typename Format::Bits)) Elements {
  typename Format::Bits element[kCount];
};

template <class From, class To>
struct Converted {
  template <unsigned kCount>
  SF_DEVICE Elements<To, kCount> operator()(const Elements<From, kCount>& in) const {
    Elements<To, kCount> out;
    if constexpr (std::is_same_v<From, To>) {
      out = in;
    } else if constexpr (sizeof(typename From::Bits) == 1 && sizeof(typename To::Bits) == 2) {
      // A byte is never too large or a NaN, so the quick rounding serves.
      float values[kPacked] = {};
      SF_UNROLL
      for (unsigned i = 0; i < kCount; ++i) values[i] = in.element[i];
      if constexpr (kCount == 1) {
        out.element[0] = uint16_t(encode_word(To{}, values));
      } else {
        out = bit_cast<Elements<To, kCount>>(encode_word(To{}, values) |
                                             uint64_t(encode_word(To{}, values + 2)) << 32);
      }
    } else {
      SF_UNROLL
      for (unsigned i = 0; i < kCount; ++i)
        out.element[i] = convert<To>(From::decode(in.element[i]));
    }
    return out;
  }
};

template <class In, class Change>
SF_DEVICE void move_dense(const Column& column, const Tile& tile, char* out, Change&& change) {
  using Out = decltype(change(In{}));
  const TileRows rows(tile);
  // Where the tile would begin, if all of it lay in this lane's row.
  const int64_t origin =
      tile.own_row + (tile.skipped - lane_in_warp() * tile.row_units) * sizeof(In);
  const char* const data = column.data;
  const auto find = [&](unsigned unit) SF_LAMBDA {
    const unsigned r = rows.row_of(unit);
    return Route<unsigned>{data + from_lane(origin, r) + unit * unsigned(sizeof(In)),
                           unit * unsigned(sizeof(Out)), r};
  };
  move_units(tile, tile.count, out + tile.first * sizeof(Out), find, Load<In>{}, change);
}

template <class Unit>
SF_DEVICE void copy_dense(const Column& column, const Tile& tile, char* out) {
  if (tile.row_units != 1) return move_dense<Unit>(column, tile, out, Unchanged{});
  // Rows of one unit, such as labels, stay with the lanes that found them.
  if (!tile.writes_row(lane_in_warp())) return;
  reinterpret_cast<Unit*>(out)[tile.first + lane_in_warp()] =
      Load<Unit>{}(column.data + tile.own_row);
}

// The aligned words that hold 16 bytes, which begin `shift` bytes into them.
struct ShiftedCell {
  uint32_t word[5], shift;

  static SF_DEVICE ShiftedCell load(const char* from) {
    ShiftedCell cell{{}, uint32_t(reinterpret_cast<uintptr_t>(from) % 4)};
    const auto* words = reinterpret_cast<const uint32_t*>(from - cell.shift);
    SF_UNROLL
    for (unsigned w = 0; w < 4; ++w) cell.word[w] = words[w];
    if (cell.shift != 0) cell.word[4] = words[4];
    return cell;
  }

  SF_DEVICE Block bytes() const {
    Block block;
    SF_UNROLL
    for (unsigned w = 0; w < 4; ++w) block.word[w] = funnel_shift(word[w], word[w + 1], shift);
    return block;
  }
};

// Each row has as many cells as any other, and `margin_bytes` before and after them together.
SF_DEVICE void move_shifted(const Column& column, const Tile& tile, char* out,
                            unsigned margin_bytes) {
  const uint64_t cell_bytes = tile.row_units * kBlockBytes, row_bytes = cell_bytes + margin_bytes;
  const char* const data = column.data;
  out += tile.first_row * row_bytes;
  const auto margin_before = [&](unsigned r) SF_LAMBDA {
    const unsigned start = unsigned(reinterpret_cast<uintptr_t>(out)) + r * margin_bytes;
    return kOverreach + (0 - start - kOverreach) % kBlockBytes;
  };

  // A row's margins go with the tile in which it begins, a byte at a time.
  const TileRows rows(tile);
  const unsigned first = tile.skipped != 0, last = rows.row_of(tile.count - 1);
  const Divisor margins(margin_bytes);
  const auto find_byte = [&](unsigned byte) SF_LAMBDA {
    const unsigned done = margins.quotient_of(byte), r = first + done;
    byte -= done * margin_bytes;
    const uint64_t within = byte + (byte < margin_before(r) ? 0 : cell_bytes);
    return Route<uint64_t>{data + from_lane(tile.own_row, r) + within, r * row_bytes + within, r};
  };
  move_units(tile, (last + 1 - first) * margin_bytes, out, find_byte, Load<uint8_t>{}, Unchanged{});

  const uint64_t skipped_bytes = tile.skipped * kBlockBytes;
  const int64_t origin = tile.own_row + (skipped_bytes - lane_in_warp() * row_bytes);
  const auto find_cell = [&](unsigned cell) SF_LAMBDA {
    const unsigned r = rows.row_of(cell);
    const unsigned within = cell * kBlockBytes + r * margin_bytes + margin_before(r);
    return Route<unsigned>{data + from_lane(origin, r) + within, within, r};
  };
  move_units(
      tile, tile.count, out + skipped_bytes, find_cell,
      [](const char* from) SF_LAMBDA { return ShiftedCell::load(from); },
      [](const ShiftedCell& cell) SF_LAMBDA { return cell.bytes(); });
}

// A unit is `kCount` neighbours on the innermost axis, read one by one and stored at once.
template <class From, class To, unsigned kCount>
SF_DEVICE void move_strided(const Column& column, const Tile& tile, char* out) {
  static_assert(kMaxStridedRank == 3);
  // An axis that the row lacks is only ever at 0, so any other can stand for it.
  const Axis inner = column.axes[0], middle = column.axes[smaller(column.rank - 1, 1u)];
  const Axis outer = column.axes[column.rank - 1];
  const Divisor line(uint32_t(inner.size) / kCount), plane(uint32_t(middle.size));
  // What an offset gains with each unit, and beyond that with each line and plane, modulo 2^32.
  const uint32_t per_unit = uint32_t(inner.stride) * kCount;
  const uint32_t per_line = uint32_t(middle.stride - inner.size * inner.stride);
  const uint32_t per_plane = uint32_t(outer.stride - middle.size * middle.stride);
  const TileRows rows(tile);
  const char* const data = column.data;
  constexpr unsigned kOutBytes = sizeof(Elements<To, kCount>);

  const auto find = [&](unsigned unit) SF_LAMBDA {
    const unsigned r = rows.row_of(unit);
    const uint32_t n = uint32_t(tile.skipped) + unit - r * uint32_t(tile.row_units);
    const uint32_t lines = line.quotient_of(n), planes = plane.quotient_of(lines);
    const int32_t within = int32_t(n * per_unit + lines * per_line + planes * per_plane);
    return Route<unsigned>{data + from_lane(tile.own_row, r) + within, unit * kOutBytes, r};
  };
  const auto load = [&](const char* from) SF_LAMBDA {
    Elements<From, kCount> unit;
    SF_UNROLL
    for (int32_t i = 0; i < int32_t(kCount); ++i) {
      unit.element[i] = Load<typename From::Bits>{}(from + int64_t(i) * int32_t(inner.stride));
    }
    return unit;
  };
  // Sixteen loads in flight, each with its address, would not leave enough registers.
  constexpr unsigned kUnits = kCount == 1 ? kInFlight : kInFlight / 2;
  move_units<kUnits>(tile, tile.count, out + tile.first * kOutBytes, find, load,
                     Converted<From, To>{});
}

// Any strides, alignment and conversion, an element at a time.
SF_DEVICE void move_general(const Column& column, const Tile& tile, char* out) {
  const unsigned bytes = column.item_bytes, out_bytes = column.out_item_bytes();
  const TileRows rows(tile);
  SF_NO_UNROLL
  for (unsigned done = 0; done < tile.count; done += kWarp) {
    const unsigned unit = done + lane_in_warp(), r = rows.row_of(unit);
    const int64_t row = from_lane(tile.own_row, r);
    if (unit >= tile.count || !tile.writes_row(r)) continue;
    const char* from =
        column.data + row + column.element_offset(tile.skipped + unit - r * tile.row_units);
    char* to = out + (tile.first + unit) * out_bytes;
    if (column.converts()) {
      store_element(to,
                    convert_element(load_element(from, bytes), DType(opaque(unsigned(column.from))),
                                    DType(opaque(unsigned(column.to)))),
                    out_bytes);
      continue;
    }
    const unsigned word = smaller(bytes & (0 - bytes), 8u);
    SF_NO_UNROLL
    for (unsigned at = 0; at < bytes; at += word) {
      store_element(to + at, load_element(from + at, word), word);
    }
  }
}

}  // namespace samefeed::cuda

// The gather kernel. A warp moves a tile at a time, and its lanes each work out one of its rows.
#include "cuda/moves.cuh"

namespace samefeed::cuda {

struct GatherArguments {
  Batch<Column> batch;
  RowMap map;
};

namespace {

// Where row `i` of the batch lies, from the column's `data`. False if another column writes it.
SF_DEVICE bool find_row(const GatherArguments& arguments, const Column& column, uint64_t i,
                        int64_t& offset) {
  const RowMap& map = arguments.map;
  const uint64_t window = map.fanout == 1 ? i : i / map.fanout;
  const uint64_t row = arguments.batch.row(window);
  if (map.nodes == nullptr) {
    offset = column.row(row) - column.data;
    return true;
  }
  const Location location = map.locate(row, i - window * map.fanout);
  const ColumnSegment& segment = column.segments[location.leaf];
  offset = segment.offset_of(location.row, location.within);
  return segment.present;
}

// False if the column writes none of the tile's rows.
SF_DEVICE bool find_rows(const GatherArguments& arguments, const Column& column, Tile& tile) {
  const unsigned lane = lane_in_warp();
  tile.present = lanes_where(tile.has_row(lane) &&
                             find_row(arguments, column, tile.first_row + lane, tile.own_row));
  if (tile.present == 0) return false;
  // Any other row is read from one of these, so that no load needs a condition.
  tile.own_row = from_lane(tile.own_row, tile.writes_row(lane) ? lane : 31 - __clz(tile.present));
  return true;
}

template <class Visitor>
SF_DEVICE void visit_model_float(DType dtype, Visitor&& visitor) {
  if (dtype == DType::kFloat32) return visitor(Native<float>{});
  return dtype == DType::kFloat16 ? visitor(Float16{}) : visitor(BFloat16{});
}

// Calls `visitor(source format, target format)`, for one of the common conversions.
template <class Visitor>
SF_DEVICE void visit_conversion(const Column& column, Visitor&& visitor) {
  const auto from = [&](auto source) SF_LAMBDA {
    visit_model_float(column.to, [&](auto target) SF_LAMBDA {
      if constexpr (!std::is_same_v<decltype(source), decltype(target)>) visitor(source, target);
    });
  };
  if (column.from == DType::kUInt8) return from(Native<uint8_t>{});
  visit_model_float(column.from, from);
}

SF_DEVICE void move_tile(Method method, const Column& column, const Tile& tile, char* out) {
  const auto convert = [&](auto from, auto to) SF_LAMBDA {
    using From = decltype(from);
    const Converted<From, decltype(to)> change;
    if (method.packed) return move_dense<Elements<From, kPacked>>(column, tile, out, change);
    move_dense<Elements<From, 1>>(column, tile, out, change);
  };
  const auto strided = [&](auto from, auto to) SF_LAMBDA {
    using From = decltype(from);
    if constexpr (packs_strided(sizeof(typename From::Bits), !std::is_same_v<From, decltype(to)>)) {
      if (method.packed) return move_strided<From, decltype(to), kPacked>(column, tile, out);
    }
    move_strided<From, decltype(to), 1>(column, tile, out);
  };
  switch (method.move) {
    case Move::kCopy:
      if (method.unit_bytes == kBlockBytes) return copy_dense<Block>(column, tile, out);
      return visit_width(method.unit_bytes, [&](auto format) SF_LAMBDA {
        copy_dense<typename decltype(format)::Bits>(column, tile, out);
      });
    case Move::kShiftedCopy:
      return move_shifted(column, tile, out, method.margin_bytes);
    case Move::kConvert:
      return visit_conversion(column, convert);
    case Move::kStrided:
      if (column.converts()) return visit_conversion(column, strided);
      return visit_width(column.item_bytes,
                         [&](auto format) SF_LAMBDA { strided(format, format); });
    case Move::kGeneral:
      return move_general(column, tile, out);
  }
}

// What a warp needs from one tile to the next. Its loops need nearly all registers.
struct Job {
  uint64_t row_units, units;
  Method method;
  uint16_t field, tile_units;
  unsigned warp, warps;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    samefeed_gather(const __grid_constant__ GatherArguments arguments) {
  const Batch<Column>& batch = arguments.batch;
  const Share share = batch.share();
  const Column& column = batch.fields[share.field];
  const Tiling tiling(column, Strides::of(column), batch.extent(), arguments.map,
                      batch.outputs[share.field]);
  const unsigned warp = share.block * kWarps + threadIdx.x / kWarp, warps = share.blocks * kWarps;
  const HeldByWarp<Job> held({tiling.row_units, tiling.units, tiling.method, uint16_t(share.field),
                              uint16_t(tiling.tile_units_for(warps)), warp, warps});

  SF_NO_UNROLL
  for (unsigned pass = 0;; ++pass) {
    const Job job = held.get();
    const uint64_t first = (job.warp + uint64_t(pass) * job.warps) * job.tile_units;
    if (first >= job.units) return;
    Tile tile(first, unsigned(smaller<uint64_t>(job.units - first, job.tile_units)), job.row_units);
    if (!find_rows(arguments, batch.fields[job.field], tile)) continue;
    const unsigned field = opaque(job.field);
    move_tile(job.method, batch.fields[field], tile, batch.outputs[field]);
  }
}

void launch_gather(const Column* columns, size_t count, const Position& position, const RowMap& map,
                   void* const* outputs, Queue queue) {
  GatherArguments arguments;
  arguments.batch.position = position;
  arguments.map = map;
  launch_fields(samefeed_gather, arguments, columns, count, outputs, queue,
                [&](const Column& column, const char* out) -> uint64_t {
                  if (column.row_bytes() == 0) return 0;
                  const Extent extent(position.selection);
                  return Tiling(column, Strides::at_best(column), extent, map, out).turns();
                });
}

void load_gather() { load(samefeed_gather); }

}  // namespace samefeed::cuda

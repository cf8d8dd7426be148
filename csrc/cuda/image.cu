// The kernel for pictures. A warp takes a run of one picture's pixels, so that its row and its crop
// are worked out once for many. Neighbouring threads read and write neighbouring pixels.
#include "core/image.h"
#include "cuda/grid.cuh"
#include "cuda/words.cuh"

namespace samefeed::cuda {

template <>
inline constexpr unsigned kFieldsInLaunch<ImageField> = 8;

struct ImageArguments {
  Batch<ImageField> batch;
  SideColumns side;
  RowMap map;
  ImageDraws draws;
  const Cursor* cursor;  // under a graph, it has the draws
};

namespace {

constexpr unsigned kQuad = 4;          // pixels that a thread takes at once
constexpr unsigned kRunPixels = 1024;  // a warp's turn

SF_INLINE unsigned runs_in_picture(const ImageField& field) {
  return (field.pixels() + kRunPixels - 1) / kRunPixels;
}

// One warp's pixels, and where their picture lies.
struct PixelRun {
  const char* picture;
  char* out;
  Crop crop;
  unsigned first, end;
};

SF_DEVICE ImageDraws draws_of(const ImageArguments& arguments) {
  const Cursor* cursor = arguments.cursor;
  if (cursor == nullptr) return arguments.draws;
  const Progress& progress = cursor->progress;  // which is one step on
  return ImageDraws::of(cursor->order, progress.next.first - progress.stride,
                        progress.next.step - 1, progress.next.epoch);
}

template <class To>
SF_DEVICE void store_four(char* out, const float* values) {
  Block block;
  SF_UNROLL
  for (unsigned i = 0; i < 4; ++i) block.word[i] = bit_cast<uint32_t>(values[i]);
  if constexpr (sizeof(typename To::Bits) == 4) {
    *reinterpret_cast<Block*>(out) = block;
  } else {
    *reinterpret_cast<uint64_t*>(out) = narrow_word(To{}, block.word[0], block.word[1]) |
                                        uint64_t(narrow_word(To{}, block.word[2], block.word[3]))
                                            << 32;
  }
}

// Packed uint8, to lines of whole and aligned quads.
template <unsigned kChannels, bool kPlanar, class To>
SF_DEVICE void write_quads(const ImageField& field, const PixelRun& run) {
  constexpr unsigned kItem = sizeof(typename To::Bits), kTurn = kWarp * kQuad;
  const unsigned width = opaque(unsigned(field.width));
  const unsigned lines_in_turn = kTurn / width, columns_in_turn = kTurn % width;
  unsigned at = run.first + threadIdx.x % kWarp * kQuad, y = at / width, x = at - y * width;
  const int32_t step = run.crop.mirrored ? -1 : 1;
  SF_NO_UNROLL
  for (; at < run.end; at += kTurn) {
    const int32_t line = run.crop.top + int32_t(y), first = field.column_of(run.crop, int32_t(x));
    const char* const pixels = run.picture + line * field.line_stride;
    uint32_t bytes[kQuad][kChannels];
    SF_UNROLL
    for (unsigned p = 0; p < kQuad; ++p) {
      const int32_t column = first + int32_t(p) * step;
      const bool stored = field.has_line(line) & field.has_column(column);
      const auto* pixel = reinterpret_cast<const uint8_t*>(pixels) + column * int32_t(kChannels);
      SF_UNROLL
      for (unsigned c = 0; c < kChannels; ++c) bytes[p][c] = stored ? pixel[c] : 0;
    }
    const unsigned plane = opaque(field.pixels());  // or each plane would keep a pointer
    float values[kQuad * kChannels];
    SF_UNROLL
    for (unsigned e = 0; e < kQuad * kChannels; ++e) {
      const unsigned p = kPlanar ? e % kQuad : e / kChannels,
                     c = kPlanar ? e / kQuad : e % kChannels;
      values[e] = field.of_byte(bytes[p][c], c);
    }
    SF_UNROLL
    for (unsigned v = 0; v < kChannels; ++v) {
      const uint64_t element =
          kPlanar ? uint64_t(v) * plane + at : uint64_t(at) * kChannels + v * kQuad;
      store_four<To>(run.out + element * kItem, values + v * kQuad);
    }
    x += columns_in_turn, y += lines_in_turn;
    if (x >= width) x -= width, ++y;
  }
}

template <unsigned kChannels>
SF_DEVICE void write_quads(const ImageField& field, const PixelRun& run) {
  const auto in_format = [&](auto format) SF_LAMBDA {
    if constexpr (kChannels > 1) {
      if (!field.planar) return write_quads<kChannels, false, decltype(format)>(field, run);
    }
    write_quads<kChannels, true, decltype(format)>(field, run);
  };
  if (field.to == DType::kFloat32) return in_format(Native<float>{});
  if (field.to == DType::kFloat16) return in_format(Float16{});
  in_format(BFloat16{});
}

// Any dtype, strides and width, a pixel at a time.
SF_DEVICE void write_pixels(const ImageField& field, const PixelRun& run) {
  SF_NO_UNROLL
  for (unsigned at = run.first + threadIdx.x % kWarp; at < run.end; at += kWarp) {
    const unsigned y = at / unsigned(field.width);
    const int32_t line = run.crop.top + int32_t(y);
    const int32_t column = field.column_of(run.crop, int32_t(at - y * unsigned(field.width)));
    const bool stored = field.has_line(line) && field.has_column(column);
    const int64_t offset = line * field.line_stride + column * field.pixel_stride;
    SF_NO_UNROLL
    for (unsigned c = 0; c < field.channels; ++c) {
      const char* const from = run.picture + (offset + c * field.channel_stride);
      const uint64_t word = stored ? load_element(from, item_size(field.from)) : 0;
      const float value =
          field.from == DType::kUInt8
              ? field.of_byte(uint32_t(word), c)
              : field.of_wide(bit_cast<double>(convert_element(word, field.from, DType::kFloat64)),
                              c);
      uint32_t bits = bit_cast<uint32_t>(value);
      if (field.to == DType::kFloat16) bits = Float16::encode_any(value);
      if (field.to == DType::kBFloat16) bits = BFloat16::encode_any(value);
      const uint64_t element =
          field.planar ? uint64_t(c) * field.pixels() + at : uint64_t(at) * field.channels + c;
      store_element(run.out + element * item_size(field.to), bits, item_size(field.to));
    }
  }
}

// Row `i` of each, by one warp.
SF_DEVICE void write_side_columns(const SideColumns& side, uint64_t i, const Location& location) {
  SF_NO_UNROLL
  for (unsigned f = 0; f < side.count; ++f) {
    const Column& column = side.columns[f];
    const char* const row = row_at(column, location);
    SF_NO_UNROLL
    for (unsigned e = threadIdx.x % kWarp; e < column.row_elements; e += kWarp) {
      const uint64_t word = load_element(row + e * column.item_bytes, column.item_bytes);
      const unsigned bytes = column.out_item_bytes();
      store_element(side.outputs[f] + (i * column.row_elements + e) * bytes,
                    convert_element(word, column.from, column.to), bytes);
    }
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    samefeed_image(const __grid_constant__ ImageArguments arguments) {
  const Batch<ImageField>& batch = arguments.batch;
  const unsigned own_field = batch.share().field;

  SF_NO_UNROLL
  for (unsigned round = 0;; ++round) {
    // The block's share is worked out anew, since the loops below need the registers.
    const unsigned number = opaque(own_field);
    const unsigned first_block = number == 0 ? 0 : batch.end_block[number - 1];
    const uint64_t block =
        uint64_t(round) * (batch.end_block[number] - first_block) + (blockIdx.x - first_block);
    const uint64_t turn = block * kWarps + opaque(threadIdx.x) / kWarp;
    const ImageField& field = batch.fields[number];
    const unsigned runs = runs_in_picture(field);
    const uint64_t i = turn / runs;
    if (i >= batch.extent().count) return;
    PixelRun run;
    const Location location = locate(arguments.map, field.gathered ? i : batch.row(i));
    run.picture = row_at(field, location);
    run.first = unsigned(turn - i * runs) * kRunPixels;
    if (number == 0 && run.first == 0) write_side_columns(arguments.side, i, location);
    run.crop = field.crop(draws_of(arguments)(i));
    run.out = batch.outputs[number] + i * field.pixels() * (field.channels * item_size(field.to));
    run.end = smaller(run.first + kRunPixels, field.pixels());
    const bool aligned =
        (reinterpret_cast<uintptr_t>(run.out) & (4 * item_size(field.to) - 1)) == 0;
    if (!field.packed_bytes() || unsigned(field.width) % kQuad != 0 || !aligned) {
      write_pixels(field, run);
    } else if (field.channels == 3) {
      write_quads<3>(field, run);
    } else if (field.channels == 1) {
      write_quads<1>(field, run);
    } else if (field.channels == 4) {
      write_quads<4>(field, run);
    } else {
      write_quads<2>(field, run);
    }
  }
}

void launch_images(const ImageField* fields, size_t count, const SideColumns& side,
                   const Position& position, const RowMap& map, const ImageDraws& draws,
                   const Cursor* cursor, void* const* outputs, Queue queue) {
  ImageArguments arguments;
  arguments.batch.position = position;
  arguments.side = side;
  arguments.map = map;
  arguments.draws = draws;
  arguments.cursor = cursor;
  launch_fields(samefeed_image, arguments, fields, count, outputs, queue,
                [&](const ImageField& field, const char*) {
                  return ceil_div(position.selection.count * runs_in_picture(field), kWarps);
                });
}

void load_images() { load(samefeed_image); }

}  // namespace samefeed::cuda

#include "plan/ragged_plan.h"

#include <stdexcept>

#include "cpu/ragged.h"
#include "cpu/rows.h"

namespace samefeed {

size_t RaggedPlan::add_source(std::vector<RaggedPiece> on_host,
                              const std::vector<RaggedPiece>& pieces,
                              std::vector<uint64_t> leaf_starts) {
  const RaggedRows rows{keep_all(pieces), keep_all(leaf_starts), uint32_t(pieces.size())};
  sources_.push_back({std::move(on_host), std::move(leaf_starts), rows, device() == nullptr});
  return sources_.size() - 1;
}

void RaggedPlan::add_field(FieldRecipe recipe, const std::vector<Axis>& axes,
                           const std::vector<ColumnSegment>& segments) {
  Source& source = sources_.at(recipe.source);
  source.measured |= recipe.length == 0;
  recipe.field.rows = source.rows;
  recipe.field.items.rank = uint32_t(axes.size());
  recipe.field.items.axes = keep_all(axes);
  recipe.field.items.segments = keep_all(segments);
  recipes_.push_back(recipe);
}

RaggedPlan::Measures RaggedPlan::measure(const Slot& slot) const {
  Selection selection;
  host_->order().select(slot, selection);
  const RowMap& map = host_->row_map();
  Measures measures(sources_.size());
  for (size_t s = 0; s < sources_.size(); ++s) {
    const Source& source = sources_[s];
    if (!source.measured) continue;
    const RaggedRows rows{source.pieces.data(), source.leaf_starts.data(), source.rows.count};
    Measured& measured = measures[s];
    measured.spans.resize(slot.count);
    measured.bounds.resize(slot.count + 1);
    cpu::for_row_chunks(selection, 0, slot.count, [&](uint64_t i, const uint64_t* row, size_t n) {
      for (size_t r = 0; r < n; ++r) {
        const Location at =
            map.nodes != nullptr ? map.locate(row[r], 0) : Location{0, row[r], 0, 1};
        measured.spans[i + r] = rows.span(at.leaf, at.row);
      }
    });
    for (uint64_t i = 0; i < slot.count; ++i) {
      measured.longest = larger(measured.longest, measured.spans[i].length);
      measured.bounds[i + 1] = measured.bounds[i] + measured.spans[i].length;
    }
  }
  return measures;
}

RaggedField RaggedPlan::sized(const FieldRecipe& recipe, const Measures& measures) const {
  RaggedField field = recipe.field;
  field.width = recipe.length;
  if (recipe.length != 0) return field;
  const Measured& measured = measures.at(recipe.source);
  field.width = ceil_div(measured.longest, recipe.multiple) * recipe.multiple;
  if (field.layout == RaggedLayout::kPack) field.bounds = measured.bounds.data();
  return field;
}

size_t RaggedPlan::leading_axes(size_t output, uint64_t rows, const Measures& measures,
                                uint64_t* axes) const {
  axes[0] = rows;
  if (output < size()) return 1;
  const FieldRecipe& recipe = recipes_[output - size()];
  const RaggedField field = sized(recipe, measures);
  const auto require = [&](uint64_t count) {
    if (count <= recipe.max_count) return;
    throw std::range_error("this batch counts up to " + std::to_string(count) + ", which " +
                           kDTypes[size_t(field.items.to)].name +
                           " does not hold; give that field a wider type in dtypes=");
  };
  const uint64_t longest = smaller(measures[recipe.source].longest, field.width);
  switch (field.part) {
    case RaggedPart::kOffsets:
      require(field.bounds[rows]);
      axes[0] = rows + 1;
      return 1;
    case RaggedPart::kLengths:
      require(longest);
      return 1;
    case RaggedPart::kPositions:
      require(longest - (longest != 0));
      break;
    case RaggedPart::kValues:
    case RaggedPart::kMask:
      break;
  }
  if (field.layout == RaggedLayout::kPack) {
    axes[0] = field.bounds[rows];
    return 1;
  }
  axes[1] = field.width;
  return 2;
}

std::vector<RaggedField> RaggedPlan::device_fields(const Measures& measures) const {
  std::vector<RaggedField> fields;
  for (const Column& column : columns_) {
    fields.push_back({column, {}, RaggedPart::kValues, RaggedLayout::kPadRight, 0, 1, nullptr});
  }
  for (const FieldRecipe& recipe : recipes_) fields.push_back(sized(recipe, measures));
  return fields;
}

void RaggedPlan::write(const Slot& slot, const Measures& measures, void* const* outputs,
                       cuda::Stream stream, const std::function<void()>& between) const {
  cuda::Position position;
  position.on_device = nullptr;
  if (device_ == nullptr) {
    if (size() != 0) run_in_slices(slot, outputs, between);
    for (size_t f = 0; f < recipes_.size(); ++f) {
      cpu::gather_ragged(sized(recipes_[f], measures), measures[recipes_[f].source].spans.data(),
                         slot.count, static_cast<char*>(outputs[size() + f]), kSliceBytes, between);
    }
    return;
  }

  std::vector<std::shared_ptr<void>> staged;
  const auto stage = [&](const uint64_t* table, size_t count) {
    staged.push_back(device_->stage(table, count * sizeof *table));
    return static_cast<const uint64_t*>(staged.back().get());
  };
  order_.select(slot, position.selection);
  if (slot.listed != nullptr && slot.count != 0) {
    position.selection.listed = stage(slot.listed, slot.count);
  }
  std::vector<RaggedField> fields = device_fields(measures);
  std::vector<const uint64_t*> bounds(sources_.size());
  for (size_t f = 0; f < recipes_.size(); ++f) {
    RaggedField& field = fields[size() + f];
    if (field.bounds == nullptr) continue;
    const uint64_t*& uploaded = bounds[recipes_[f].source];
    if (uploaded == nullptr) uploaded = stage(field.bounds, slot.count + 1);
    field.bounds = uploaded;
  }
  if (!staged.empty()) device_->order(device_->stream(), stream);
  device_->gather_ragged(fields.data(), fields.size(), position, map_, outputs, stream);
  if (!staged.empty()) device_->order(stream, device_->stream());
  if (launches_) launches_->note(stream);
}

std::shared_ptr<cuda::Replay> RaggedPlan::record_padded(const Progress& progress,
                                                        void* const* outputs,
                                                        cuda::Stream stream) const {
  const std::vector<RaggedField> fields = device_fields({});
  auto replay = device_->record_advance(Cursor{order_, progress, {}}, stream);
  cuda::Position position;
  position.on_device = &static_cast<const Cursor*>(replay->cursor.get())->selection;
  order_.select(progress.next, position.selection);
  device_->gather_ragged(fields.data(), fields.size(), position, map_, outputs, stream);
  return replay;
}

}  // namespace samefeed

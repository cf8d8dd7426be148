#include "plan/plan.h"

#include "cpu/fill.h"
#include "cpu/float_mode.h"
#include "cpu/gather.h"
#include "cpu/isa.h"
#include "plan/recipes.h"

namespace samefeed {

// A short pattern is repeated up to this size, so that it is copied in long runs.
constexpr size_t kLeastPatternBytes = 4096;

const void* Plan::keep(const void* data, size_t bytes) {
  if (device_ != nullptr) {
    tables_.push_back(device_->allocate(bytes));
    device_->copy(tables_.back().get(), data, bytes);
  } else {
    tables_.emplace_back(new char[bytes], std::default_delete<char[]>());
    memcpy(tables_.back().get(), data, bytes);
  }
  return tables_.back().get();
}

void Plan::add(FillField field, DType stored) {
  const cpu::DefaultFloatMode mode;
  const DType own = field.recipe.stored;
  field.recipe = recipes::stored_as(field.recipe, stored);
  if (field.recipe.kind == Kind::kPattern) {
    Pattern& pattern = field.recipe.pattern;
    const size_t bytes = pattern.period * item_size(stored);
    const size_t copies = ceil_div(kLeastPatternBytes, bytes);
    std::vector<char> table(copies * bytes);
    if (own == stored) {
      memcpy(table.data(), pattern.elements, bytes);
    } else {
      cpu::kernels().convert(own, stored, pattern.elements, pattern.period, table.data());
    }
    for (size_t i = 1; i < copies; ++i) memcpy(&table[i * bytes], table.data(), bytes);
    pattern = {keep(table.data(), table.size()), pattern.period * copies};
  }
  fills_.push_back(field);
}

void Plan::add(Column column, std::vector<Axis> axes) {
  column.rank = uint32_t(axes.size());
  if (!axes.empty()) {
    column.axes = static_cast<const Axis*>(keep(axes.data(), axes.size() * sizeof(Axis)));
  }
  columns_.push_back(column);
}

size_t Plan::output_bytes(size_t field, uint64_t rows) const {
  if (fills_.empty()) return rows * columns_[field].out_row_bytes();
  const FillField& fill = fills_[field];
  return (fill.batched ? rows : 1) * fill.row_elements * item_size(fill.recipe.stored);
}

void Plan::launch(const cuda::Position& position, void* const* outputs, cuda::Stream stream) const {
  if (fills_.empty()) {
    device_->gather(columns_.data(), size(), position, outputs, stream);
  } else {
    device_->fill(order_.key, fills_.data(), size(), position, outputs, stream);
  }
}

void Plan::run(const Slot& slot, void* const* outputs, cuda::Stream stream) const {
  cuda::Position position;
  position.on_device = nullptr;
  order_.select(slot, position.selection);
  if (device_ != nullptr) {
    launch(position, outputs, stream);
  } else if (fills_.empty()) {
    cpu::gather(columns_.data(), size(), position.selection, outputs);
  } else {
    cpu::fill(order_.key, fills_.data(), size(), position.selection, outputs);
  }
}

std::shared_ptr<cuda::Replay> Plan::record(const Progress& progress, void* const* outputs,
                                           cuda::Stream stream) const {
  auto replay = device_->record_advance(Cursor{order_, progress, {}}, stream);
  cuda::Position position;
  position.on_device = &static_cast<const Cursor*>(replay->cursor.get())->selection;
  order_.select(progress.next, position.selection);
  launch(position, outputs, stream);
  return replay;
}

}  // namespace samefeed

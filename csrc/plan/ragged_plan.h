// A plan whose batches have ragged fields, and so shapes that the host works out for each.
#pragma once

#include "core/ragged.h"
#include "plan/plan.h"

namespace samefeed {

// Its outputs are its dense columns, and then its ragged fields.
class RaggedPlan : public Plan {
 public:
  // What is known of a field before any batch.
  struct FieldRecipe {
    RaggedField field;
    size_t source;       // from `add_source`
    uint64_t length;     // the fixed width, or 0
    uint64_t multiple;   // of a width that is not fixed
    uint64_t max_count;  // that the output's dtype holds
  };

  // One source's rows in one batch.
  struct Measured {
    std::vector<Span> spans;
    std::vector<uint64_t> bounds;
    uint64_t longest = 0;
  };
  using Measures = std::vector<Measured>;

  // `host` has the same order and row map, on the host. It is needed only with a device.
  RaggedPlan(const Order& order, cuda::Device* device, const Plan* host)
      : Plan(order, device), host_(host != nullptr ? host : this) {}
  RaggedPlan(const RaggedPlan&) = delete;

  // The same pieces twice: with their offsets on the host, and where the plan runs.
  size_t add_source(std::vector<RaggedPiece> on_host, const std::vector<RaggedPiece>& pieces,
                    std::vector<uint64_t> leaf_starts);
  void add_field(FieldRecipe recipe, const std::vector<Axis>& axes,
                 const std::vector<ColumnSegment>& segments);

  size_t outputs() const { return size() + recipes_.size(); }
  // Reads offsets on the host, and never waits for a device.
  Measures measure(const Slot& slot) const;
  // The axes of an output that come before an item's own. Throws if its counts do not fit.
  size_t leading_axes(size_t output, uint64_t rows, const Measures& measures, uint64_t* axes) const;
  // On the host, `between` is as for `run_in_slices`.
  void write(
      const Slot& slot, const Measures& measures, void* const* outputs, cuda::Stream stream,
      const std::function<void()>& between = [] {}) const;
  // As `Plan::record`, for fields of a fixed length.
  std::shared_ptr<cuda::Replay> record_padded(const Progress& progress, void* const* outputs,
                                              cuda::Stream stream) const;

 private:
  struct Source {
    std::vector<RaggedPiece> pieces;
    std::vector<uint64_t> leaf_starts;
    RaggedRows rows;
    bool measured;  // a device needs no help with a fixed length
  };

  RaggedField sized(const FieldRecipe& recipe, const Measures& measures) const;
  std::vector<RaggedField> device_fields(const Measures& measures) const;

  const Plan* host_;
  std::vector<Source> sources_;
  std::vector<FieldRecipe> recipes_;
};

}  // namespace samefeed

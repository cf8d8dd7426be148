// Runs the jobs on standard input, which client.py writes. A job is a name and its arguments.
// Every number is 8 bytes, and a string or an answer is a length and that many bytes.
#include <cfenv>
#include <cstdio>
#include <optional>
#include <string>

#include "buffer.h"
#include "cpu/finite.h"
#include "cpu/float_mode.h"
#include "cpu/isa.h"
#include "cpu/rows.h"
#include "cpu/thread_pool.h"
#include "plan/alias.h"
#include "plan/image_plan.h"
#include "plan/ragged_plan.h"
#include "plan/recipes.h"

using namespace samefeed;

namespace {

void read_into(void* to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) throw std::runtime_error("a job ends too early");
}

uint64_t number() {
  uint64_t value;
  read_into(&value, sizeof value);
  return value;
}

double real() { return bit_cast<double>(number()); }

Buffer bytes(size_t lead = 0) {
  Buffer buffer(number(), lead);
  read_into(buffer.data(), buffer.size());
  return buffer;
}

std::string text() {
  const Buffer buffer = bytes();
  return {buffer.data(), buffer.size()};
}

void answer(const void* data, uint64_t bytes) {
  fwrite(&bytes, sizeof bytes, 1, stdout);
  fwrite(data, 1, bytes, stdout);
  fflush(stdout);
}

// Flush-to-zero and rounding upward; on Arm, also default NaNs and the other half precision.
void spoil_float_mode() {
  fesetround(FE_UPWARD);
#ifdef __aarch64__
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  asm volatile("msr fpcr, %0" : : "r"(mode | 7u << 24));
#else
  _mm_setcsr(_mm_getcsr() | 0x8040);
#endif
}

bool flushes_to_zero() {
  volatile float min_normal = 0x1p-126f;
  return bit_cast<uint32_t>(min_normal / 2) == 0;
}

// The elements of a braced list are read in order, unlike a call's arguments.
Order read_order() {
  Order order{expand_seed(number()),
              number(),
              number(),
              {number(), number()},
              OrderKind(number()),
              uint32_t(number()),
              {},
              {},
              nullptr};
  for (uint32_t s = 0; s < order.stages; ++s) {
    const uint64_t size = number(), seed = number();
    order.stage[s] = {make_permutation(size, expand_seed(seed), kSplitId, 0), number(), number()};
  }
  return order;
}

Slot read_slot() { return {number(), number(), number(), number(), nullptr}; }

class Session {
 public:
  void perform(const std::string& job) {
    if (job == "isa") return cpu::use_isa(text());
    if (job == "isas") return list_isas();
    if (job == "threads") return cpu::set_num_threads(unsigned(number()));
    if (job == "spoil_float_mode") return spoil_float_mode();
    if (job == "restore_float_mode") return void(fesetenv(FE_DFL_ENV));
    if (job == "flushes_to_zero") return answer("y", flushes_to_zero());
    if (job == "finite") return check_finite();
    if (job == "plan") return start_plan();
    if (job == "fill") return add_fill();
    if (job == "column") return add_column();
    if (job == "weights") return add_weights();
    if (job == "map") return set_row_map();
    if (job == "run") return run();
    if (job == "ragged") return run_ragged();
    if (job == "image") return run_image();
    if (job == "rows") return list_rows();
    throw std::runtime_error("there is no job " + job);
  }

 private:
  static void list_isas() {
    std::string names;
    for (const std::string& name : cpu::supported_isas()) names += name + " ";
    answer(names.data(), names.size());
  }

  static void check_finite() {
    const Buffer values = bytes(number());
    const DType dtype = DType(number());
    answer("y", cpu::all_finite(values.data(), values.size() / item_size(dtype), dtype));
  }

  void start_plan() {
    plan_.emplace(read_order(), nullptr, nullptr);
    inputs_.clear();
  }

  uint64_t* read_table() {
    return reinterpret_cast<uint64_t*>(inputs_.emplace_back(bytes()).data());
  }

  // With a subset's indices after them.
  void add_weights() {
    Order order = plan_->order();
    uint64_t* const table = read_table();
    build_alias_table(table, order.rows);
    order.alias = AliasTable::of(table, order.rows);
    order.indices = read_table();
    plan_.emplace(order, nullptr, nullptr);
  }

  void set_row_map() {
    const uint64_t fanout = number();
    std::vector<Node> nodes(number());
    for (Node& node : nodes) {
      node = {NodeKind(number()), uint32_t(number()), number(), number(),
              number(),           read_table(),       {}};
      const uint64_t size = number(), seed = number(), draw = number();
      node.permutation = make_permutation(size, expand_seed(seed), kMixId, draw);
    }
    plan_->set_row_map(nodes, fanout);
  }

  Recipe read_recipe() {
    const cpu::DefaultFloatMode mode;
    const std::string kind = text();
    const DType dtype = DType(number());
    std::vector<recipes::Argument> arguments;
    for (const char type : text()) {  // a letter for each argument
      if (type == 'f') arguments.emplace_back(real());
      if (type == 'i') arguments.emplace_back(number());
      if (type == 'a' || type == 'w') {  // an array of the dtype, or of 8-byte words
        const Buffer& row = inputs_.emplace_back(bytes());
        const size_t each = type == 'a' ? item_size(dtype) : sizeof(uint64_t);
        arguments.emplace_back(recipes::Elements{row.data(), row.size() / each});
      }
    }
    return recipes::preparers().at(kind)(dtype, arguments).value();
  }

  void add_fill() {
    FillField field{read_recipe(), number(), number() != 0};
    field.recipe.id = number();
    plan_->add(field, DType(number()));
  }

  void add_column() {
    const char* const memory = inputs_.emplace_back(bytes(number())).data();
    Column column{};
    column.data = memory + number();
    column.row_stride = int64_t(number());
    column.row_elements = number();
    column.item_bytes = uint32_t(number());
    column.swap_bytes = uint8_t(number());
    column.from = DType(number());
    column.to = DType(number());
    std::vector<Axis> axes(number());
    for (Axis& axis : axes) axis = {number(), int64_t(number())};
    std::vector<ColumnSegment> segments(number());
    for (ColumnSegment& segment : segments)
      segment = {int64_t(number()), int64_t(number()), 0, true};
    plan_->add(column, axes, segments);
  }

  void run() const {
    const Slot slot = read_slot();
    const size_t lead = number();
    std::vector<Buffer> outputs;
    std::vector<void*> pointers;
    for (size_t f = 0; f < plan_->size(); ++f) {
      pointers.push_back(outputs.emplace_back(plan_->output_bytes(f, slot.count), lead).data());
    }
    plan_->run(slot, pointers.data(), 0);
    for (const Buffer& output : outputs) {
      output.check_lead();
      answer(output.data(), output.size());
    }
  }

  // One output of a ragged field, whose values are dense and whose offsets have 64 bits.
  void run_ragged() {
    const Slot slot = read_slot();
    const size_t lead = number();
    RaggedField field{};
    field.items.data = inputs_.emplace_back(bytes(lead)).data();
    field.items.row_elements = number();
    field.items.from = DType(number());
    field.items.to = DType(number());
    field.items.item_bytes = item_size(field.items.from);
    field.part = RaggedPart(number());
    field.layout = RaggedLayout(number());
    field.padding = number();
    const std::vector<RaggedPiece> pieces{{0, number(), read_table(), true}};
    const size_t source = plan_->add_source(pieces, pieces, {0});
    plan_->add_field({field, source, number(), number(), ~uint64_t(0)}, {},
                     {{0, int64_t(field.items.row_bytes()), 0, true}});

    const RaggedPlan::Measures measures = plan_->measure(slot);
    uint64_t axes[] = {1, 1};
    plan_->leading_axes(0, slot.count, measures, axes);
    const Buffer output(axes[0] * axes[1] * field.items.out_row_bytes(), lead);
    void* const pointer = output.data();
    plan_->write(slot, measures, &pointer, 0);
    output.check_lead();
    answer(output.data(), output.size());
  }

  // From dense pictures.
  void run_image() const {
    const Slot slot = read_slot();
    const size_t lead = number();
    const Buffer stored = bytes(lead);
    ImageField field{};
    field.data = stored.data();
    for (int64_t* stride :
         {&field.row_stride, &field.line_stride, &field.pixel_stride, &field.channel_stride}) {
      *stride = int64_t(number());
    }
    for (int32_t* size :
         {&field.stored_height, &field.stored_width, &field.height, &field.width, &field.padding}) {
      *size = int32_t(number());
    }
    field.random = number() != 0;
    field.planar = number() != 0;
    field.flip_below = number();
    const double scale = real();
    field.from = DType(number());
    field.to = DType(number());
    std::vector<std::pair<double, double>> means_and_stds(number());
    for (auto& each : means_and_stds) each = {real(), real()};
    ImagePlan plan(plan_->order(), nullptr);
    plan.add_image(field, scale, means_and_stds, {});

    const size_t elements = slot.count * field.pixels() * means_and_stds.size();
    const Buffer output(elements * item_size(field.to), lead);
    void* const pointer = output.data();
    plan.write(slot, nullptr, &pointer, 0);
    output.check_lead();
    answer(output.data(), output.size());
  }

  void list_rows() const {
    Selection selection;
    plan_->order().select(read_slot(), selection);
    const Buffer listed(selection.count * sizeof(uint64_t));
    cpu::for_row_chunks(selection, 0, selection.count,
                        [&](uint64_t i, const uint64_t* rows, size_t count) {
                          memcpy(listed.data() + i * sizeof *rows, rows, count * sizeof *rows);
                        });
    answer(listed.data(), listed.size());
  }

  std::optional<RaggedPlan> plan_;
  std::vector<Buffer> inputs_;
};

}  // namespace

int main() {
  Session session;
  while (ungetc(getchar(), stdin) != EOF) session.perform(text());
}

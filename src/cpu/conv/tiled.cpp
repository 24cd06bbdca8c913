#include "cpu/conv/tiled.hpp"

#include <cmath>

namespace tilefold::cpu {
namespace {

// The columns of one unit: enough to store whole vectors in any layout, few enough to leave the cache to many rows.
constexpr int64_t kUnitColumns = 512, kLeastUnitPhases = 8;

// The usual words of one call of a microkernel. The weights of many more leave the cache between rows.
constexpr int64_t kDepth = 512;
// A matrix unit reads them from the second-level cache in any case, and takes long to hand over its sums.
constexpr int64_t kMatrixDepth = 1152;

// Packing that takes less of a call than this is not worth a second search.
constexpr double kLeastLateShare = 0.05;

Pieces slabs_for(int64_t channels, int64_t taps, const Wording& wording) {
  const int64_t depth = wording.step_words >= kLineFloats ? kMatrixDepth : kDepth;
  const int64_t words = wording.words(channels), most = std::max<int64_t>(depth / std::max<int64_t>(taps, 1), 1);
  if (words <= most * 3 / 2) return {channels, channels};
  const Pieces slabs = most >= kLineFloats / 2
                           ? Pieces::even(words, round_up(most - kLineFloats / 2 + 1, kLineFloats), kLineFloats)
                           : Pieces::even(words, most, wording.step_words);
  return {channels, std::min(slabs.size * wording.per_word, channels)};
}

}  // namespace

TiledKernel::TiledKernel(const std::shared_ptr<Format>& format, PhaseForm form, const Shape& shape)
    : format_(format),
      problem_(format->problem),
      isa_(format->isa),
      dot_(format->dot),
      lowering_(problem_, form, std::max(kUnitColumns / shape.blocks.size, kLeastUnitPhases), shape.fold),
      layout_(problem_, lowering_, shape.blocks,
              shape.in_slabs && !problem_.quantized()
                  ? slabs_for(problem_.in_channels, lowering_.most_taps, format->wording)
                  : Pieces{problem_.in_channels, problem_.in_channels},
              shape.panels, format->wording),
      halo_(lowering_, shape.strided_window),
      unit_phases_(lowering_.units[0].phases),
      x_bytes_(static_cast<int64_t>(element_bytes(problem_.x.dtype))),
      y_bytes_(static_cast<int64_t>(element_bytes(problem_.y.dtype))) {
  const Problem& problem = problem_;
  const auto& axes = lowering_.axes;
  grid_.extent = {layout_.groups * layout_.blocks.count() * std::ssize(lowering_.units), problem.batch,
                  axes[0].positions, axes[1].positions, axes[2].positions};
  // Neither the lanewise microkernel nor a short sum has time to spare for prefetching.
  constexpr int64_t kLeastTerms = 32;
  prefetches_ = layout_.panels.most_granules > 1 &&
                lowering_.most_taps * layout_.wording.words(problem.in_channels) >= kLeastTerms &&
                is_worth_prefetching(problem_);
  output_steps_[kImages] = problem.y.batch_stride;
  for (int i = 0; i < kAxes; ++i)
    output_steps_[kZ + i] = axes[i].positions > 1 ? axes[i].out_step * problem.y.stride[i] : 0;
  for (const Product& product : lowering_.products) {
    writes_plainly_ = writes_plainly_ && format->writes_y(shape.blocks, product);
    const int64_t depth = layout_.depth(index_of(product));
    auto kind = std::ranges::find_if(kinds_, [&](Kind k) { return k.phases == product.phases && k.depth == depth; });
    if (kind == kinds_.end()) kind = kinds_.insert(kind, {0, product.phases, depth});
    kind->count += 1 / real(std::ssize(lowering_.units));
  }
}

TiledKernel::Column TiledKernel::column(int64_t index) const {
  const Pieces& blocks = layout_.blocks;
  const int64_t units = std::ssize(lowering_.units), group = index / units / blocks.count();
  const int64_t block = index / units % blocks.count();
  return {group, block, lowering_.units[index % units], group * blocks.total + block * blocks.size,
          blocks.size_of(block)};
}

std::pair<int64_t, int64_t> TiledKernel::inputs_of(const Column& column) const {
  const int64_t first = column.first_channel / problem_.out_channels;
  const int64_t end = ceil_div(column.first_channel + column.channels, problem_.out_channels);
  return {first * problem_.in_channels, (end - first) * problem_.in_channels};
}

double TiledKernel::groups_in(const Index5& size) const {
  return std::max(1.0, real(size[kColumns]) * real(layout_.groups) / real(grid_.extent[kColumns]));
}

double TiledKernel::stage_cycles(const Index5& size, bool channels_last, int64_t channels) const {
  const HaloAxis& x = halo_.axis(2);
  const double length = real(x.extent(size[kX])) / real(x.segment_count(size[kX]));
  return halo_.pixels(size) / length * format_->load_cycles(x.source_step(size[kX]), channels_last, length, channels);
}

double TiledKernel::store_cycles(const Index5& size, bool channels_last) const {
  const double positions = real(positions_in(size));
  if (writes_plainly_ && lowering_.form == PhaseForm::aligned)
    return positions * real(unit_phases_ * layout_.blocks.size) * format_->aim_cycles();
  const double run = unit_phases_ == lowering_.axes[2].out_step ? real(size[kX]) : 1;
  return positions / run * format_->store_cycles(channels_last, run * real(unit_phases_), layout_.blocks.size);
}

double TiledKernel::weight_bytes(const Index5& size) const {
  return real(layout_.floats()) * sizeof(float) * real(size[kColumns]) / real(grid_.extent[kColumns]);
}

int64_t TiledKernel::slab_floats() const {
  return layout_.panels.padded(layout_.blocks.size) * layout_.rows_before(0, 1);
}

double TiledKernel::task_cycles(const Index5& size, int64_t scratch_bytes, bool late) const {
  const Demand need = demand(size);
  // Beside the tile and the sums: a line of interleaved sums, two tables of rows, the queue and some padding.
  constexpr double kSlackBytes = 1024;
  const double lines_bytes = prefetches_ || late ? LineQueue::kCapacity * sizeof(char*) : 0;
  const double slab_bytes = late ? real(slab_floats()) * sizeof(float) : 0;
  const double own_words = format_->scratch_words(halo_.pixels(size), real(halo_.axis(2).extent(size[kX])));
  const double tile_bytes = (need.tile_words + own_words) * kWordBytes, sum_bytes = need.sum_words * kWordBytes;
  if (tile_bytes + 2 * sum_bytes + 16 * real(positions_in(size)) + lines_bytes + slab_bytes + kSlackBytes >
      real(scratch_bytes))
    return kDoesNotFit;
  const double outputs = real(positions_in(size)) * real(size[kColumns] * unit_phases_) * real(layout_.blocks.size);
  // Blocks of channels write pieces of each pixel, which is slower once the pixels leave the cache in between.
  const double pixel_bytes = real(positions_in(size)) * real(unit_phases_) * real(layout_.blocks.total) * sizeof(float);
  const double scatter =
      layout_.blocks.count() > 1 && problem_.y.channel_stride == 1 ? 1 + overflow(4 * pixel_bytes) / 2 : 1;
  const double moved = need.inputs * real(x_bytes_) + outputs * scatter * real(std::max<int64_t>(x_bytes_, 2));
  const double weights = weight_bytes(size), footprint = problem_.least_bytes();
  // The tile shares the cache with the sums, the rows of y and the next tile's input. What overflows is fetched again
  // for each column, and weights that do not fit beside all this for each task.
  const double written = writes_plainly_ && !problem_.quantized() ? sum_bytes : 2 * sum_bytes;
  const double held = tile_bytes + written + 2 * slab_bytes +
                      std::min(need.inputs * (problem_.quantized() ? 2 : kWordBytes), tile_bytes);
  const double spilled = (overflow(held) + 2 * overflow(held / 3)) * (tile_bytes + written) * real(size[kColumns] + 1);
  const double share = real(positions_in(size)) / real(positions_in(grid_.extent));
  const double memory =
      fetch_cycles(moved + fetched_share(held + weights, share) * weights * rates().tiled.weights, footprint);
  const double packing = late ? format_->packing_passes() * weights / sizeof(float) * rates().pack.per_late_float : 0;
  return rates().task + packing + overlapped(need.cycles, memory) + fetch_cycles(spilled * rates().tiled.spill, 0);
}

Grid TiledKernel::search(int workers, int64_t scratch_bytes, bool late) const {
  return search_grid(grid_.extent, workers, [&](const Index5& size) { return task_cycles(size, scratch_bytes, late); });
}

void TiledKernel::settle(Target target) {
  const Target rated = target;
  const double packing = format_->packing_passes() * pack_cycles(problem_, target, real(layout_.floats()));
  const bool may_be_late =
      may_be_late_ && packing > kLeastLateShare * grid_.cycles && real(slab_floats()) * sizeof(float) <= cache_budget();
  Grid late = may_be_late ? search(kRatedWorkers, kMaxScratchBytes, true) : Grid{.cycles = kDoesNotFit};
  const double cycles = std::clamp(late.cycles, grid_.cycles, grid_.cycles + packing);
  if (grid_.cycles < rates().wake) target.workers = 1;
  const int workers = target.workers;
  const auto room = static_cast<int64_t>(std::min<size_t>(target.workspace_limit / workers, kMaxScratchBytes));
  if (workers != kRatedWorkers || room < kMaxScratchBytes) {
    if (const Grid grid = search(workers, room); grid.cycles < kDoesNotFit) grid_ = grid;
    if (may_be_late) late = search(workers, room, true);
  }
  // Both give the same bits, so here the threads may have a say.
  late_ = late.cycles < grid_.cycles + packing * kRatedWorkers / workers + (workers > 1 ? rates().wake : 0);
  if (late_) grid_ = late;
  const Index5 size = grid_.largest();
  streams_weights_ = weight_bytes(size) > cache_budget() / 2 || grid_.parts[kColumns] > workers;
  halo_.settle(size);
  ScratchLayout scratch;
  lines_ = scratch.add<const char*>(prefetches_ || late_ ? LineQueue::kCapacity : 0);
  late_slab_ = scratch.add<float>(late_ ? slab_floats() : 0);
  format_->prepare(layout_, lowering_, halo_, size, scratch);
  prepare(size, scratch);
  schedule_ = Schedule(grid_.tasks(), target, scratch.bytes());
  seconds_ = estimated_seconds(cycles, rated, schedule_);
}

Kernel::Needs TiledKernel::needs() const {
  const Index5 size = grid_.largest();
  return {
      .estimated_seconds = seconds_,
      .workspace_bytes = schedule_.workspace_bytes(),
      .packed_bytes = static_cast<size_t>(layout_.floats()) * sizeof(float),
      .packed_format = layout_.format(lowering_) + format_->name(),
      .detail = cat(dot_.name, are_dot_products(dot_) ? ", dot products" : "",
                    lowering_.form == PhaseForm::shifted ? ", shifted phases" : "", late_ ? ", late weights, " : ", ",
                    grid_.tasks(), " tasks of ", size[kImages], "x", size[kZ], "x", size[kY], "x", size[kX],
                    " positions by ", size[kColumns], " blocks of ", unit_phases_ * layout_.blocks.size, " columns")};
}

void TiledKernel::list_steps(const std::vector<int64_t>& places, Steps bytes) {
  const Wording& wording = layout_.wording;
  for (const Product& product : lowering_.products) {
    first_steps_.push_back(std::ssize(steps_));
    const int64_t run_taps = layout_.run_taps(index_of(product)), words = wording.words(run_taps * layout_.slabs.size);
    for (int64_t turn = 0; turn < words; turn += wording.turn_words) {
      for (int64_t tap = 0; tap < product.taps; tap += run_taps) {
        for (int64_t word = turn; word < std::min(turn + wording.turn_words, words); word += wording.step_words)
          steps_.push_back(as_offset(places[product.first_tap + tap] * bytes.pixel + word * bytes.channel));
      }
    }
  }
}

void TiledKernel::multiply(Work& work, ProductArgs& call, int64_t words) const {
  call.lookahead = work.queue.take(words, static_cast<const float*>(call.b) + words,
                                   streams_weights_ && work.late == nullptr ? words : 0);
  dot_.multiply_panel(call);
}

// Returns the slab's bias, which its panels follow.
const float* TiledKernel::pack_late(Work& work, const Column& column, int64_t slab) const {
  PackArgs args = *work.late;
  args.packed = late_slab_.in(work.scratch);
  format_->pack_slab(layout_, lowering_, args, {column.group, column.block, slab, true});
  work.queue.restart(layout_.depth(0, slab) * layout_.panels.padded(column.channels));
  const Pieces &slabs = layout_.slabs, &blocks = layout_.blocks;
  const int64_t next = (slab + 1) % slabs.count(), block = column.block + (next == 0 ? 1 : 0);
  if (block == blocks.count()) return late_slab_.in(work.scratch);
  const Weights& w = problem_.w;
  const auto bytes = static_cast<int64_t>(element_bytes(w.dtype));
  // Each filter's part is one run or, if its channels are innermost, one for each tap.
  for_each_index(w.in_stride == 1 ? kernel_of(problem_) : Index3{1, 1, 1}, [&](const Index3& tap) {
    work.queue.add(
        static_cast<const char*>(args.w) + bytes * w.offset(column.group, block * blocks.size, next * slabs.size, tap),
        bytes, {w.out_stride, 1}, blocks.size_of(block), slabs.size_of(next) * std::max<int64_t>(w.in_stride, 0));
  });
  return late_slab_.in(work.scratch);
}

void TiledKernel::sum_slab(Work& work, const Column& column, const Product& product, int64_t slab, ProductArgs call,
                           int64_t a_bytes, int64_t c_words, char* y) const {
  const Wording& wording = layout_.wording;
  const int64_t index = index_of(product), columns = product.phases * column.channels;
  const int64_t depth = layout_.depth(index, slab);
  const float* bias = work.late != nullptr ? pack_late(work, column, slab) : weights_of(work, column, product);
  const float* b = bias + layout_.panels.padded(columns) * layout_.rows_before(index, work.late != nullptr ? 0 : slab);
  // A matrix unit adds up a whole step before that meets the running sum.
  const int64_t longest = kLongestSum * (dot_.tile_rows > 1 ? wording.step_words : 1);
  const auto* a = static_cast<const char*>(call.a);
  auto* c = static_cast<float*>(call.c);
  if (y != nullptr && slab != layout_.slabs_of(product) - 1) y = nullptr;
  call.long_steps = wording.step_words > 1;
  Requantization spare{};
  layout_.panels.for_each(columns, [&](int64_t first, int64_t count, int64_t width) {
    call.a = a + first * a_bytes;
    call.columns = count;
    call.steps = steps_.data() + first_steps_[index];
    call.scales = b;
    b += wording.scale_rows * width;
    call.c_rows = nullptr;
    call.requantization = nullptr;
    int64_t done = 0;
    do {
      const int64_t words = std::min(longest, depth - done);
      const bool opens = slab == 0 && done == 0;
      call.depth = call.long_steps ? words / wording.step_words : words;
      call.b = b;
      call.c = c + first * c_words;
      call.addend = opens ? bias + first : call.c;
      call.addend_step = opens ? 0 : call.c_step;
      done += words;
      if (y != nullptr && done == depth) format_->aim(work, column, first, y, y_rows_.in(work.scratch), call, spare);
      multiply(work, call, words * width);
      b += words * width;
      call.steps += call.depth;
    } while (done < depth);
  });
}

void TiledKernel::prepare_rows(const Index5& size, const Index5& bytes, ScratchLayout& scratch) {
  for (int axis = kImages; axis <= kX; ++axis) row_steps_[axis] = as_offset(bytes[axis]);
  rows_ = scratch.add<int64_t>(positions_in(size));
  y_rows_ = scratch.add<int64_t>(positions_in(size));
  sums_ = scratch.add<float>(positions_in(size) * unit_phases_ * layout_.blocks.size);
}

ProductArgs TiledKernel::open_rows(const Work& work, const Column& column) const {
  ProductArgs call{};
  int64_t *rows = rows_.in(work.scratch), *y_rows = y_rows_.in(work.scratch);
  call.rows = rows;
  call.row_count = positions_in(work.box.size);
  call.row_step = row_steps_[kX];
  call.c_step = column.unit.phases * column.channels;
  if (work.staged >= 0) return call;
  for_each_position(work.box.size, row_steps_, [&](int64_t offset) { *rows++ = offset; });
  if (writes_plainly_) for_each_position(work.box.size, output_steps_, [&](int64_t offset) { *y_rows++ = offset; });
  return call;
}

char* TiledKernel::plain_output(const Work& work, const Column& column) const {
  if (!writes_plainly_) return nullptr;
  Index3 at{};
  for (int i = 0; i < kAxes; ++i) {
    const LoweredAxis& axis = lowering_.axes[i];
    at[i] = work.box.first[kZ + i] * axis.out_step + axis.phases[column.unit.phase[i]].first_output;
    const int64_t end = at[i] + (work.box.size[kZ + i] - 1) * axis.out_step + (i == 2 ? column.unit.phases : 1);
    if (at[i] < 0 || end > problem_.axes[i].out) return nullptr;
  }
  return static_cast<char*>(work.args.y) +
         y_bytes_ * problem_.y.offset(work.box.first[kImages], column.first_channel, at);
}

void TiledKernel::store_sums(const Work& work, const Column& column, float* sums, int64_t pitch) const {
  const int64_t line_pixels = work.box.size[kX] * column.unit.phases;
  for_each_output(work.box, column, [&](const Output& output) {
    format_->store(work, column, output, sums + (output.line * line_pixels + output.pixel) * pitch, pitch);
  });
}

void TiledKernel::run_task(const RunArgs& args, const PackArgs* late, int64_t task, char* scratch) const {
  Work work{args, {problem_, isa_, args}, scratch, LineQueue(lines_.in(scratch)), grid_.box(task), late};
  const int64_t end = work.box.first[kColumns] + work.box.size[kColumns];
  for (int64_t index = work.box.first[kColumns]; index < end; ++index) {
    const Column current = column(index);
    int64_t terms = 0;
    for (const Product& product : lowering_.products_of(current.unit))
      terms += layout_.depth(index_of(product)) * layout_.panels.padded(product.phases * current.channels);
    work.queue.restart(terms);
    if (prefetches_ && late == nullptr) {
      for_each_output(work.box, current, [&](const Output& output) { work.io.expect_store(output.row, work.queue); });
      if (index == end - 1 && task + 1 < grid_.tasks()) {
        const Box next = grid_.box(task + 1);
        const auto [first, count] = inputs_of(column(next.first[kColumns]));
        halo_.for_each_row(next, first, count, [&](const Row& row, int64_t) { work.io.expect_load(row, work.queue); });
      }
    }
    compute(work, current);
  }
}

void TiledKernel::run(const RunArgs& args) const {
  schedule_.run(args, [&](int64_t task, char* scratch) { run_task(args, nullptr, task, scratch); });
}

void TiledKernel::pack_and_run(const PackArgs& weights, const RunArgs& args) const {
  if (!late_) return Kernel::pack_and_run(weights, args);
  schedule_.run(args, [&](int64_t task, char* scratch) { run_task(args, &weights, task, scratch); });
}

}  // namespace tilefold::cpu

#include "cpu/conv/tiled.hpp"

#include <cmath>

namespace tilefold::cpu {
namespace {

// The columns of one unit: enough to store whole vectors in any layout, few enough to leave the cache to many rows.
constexpr int64_t kUnitColumns = 512, kLeastUnitPhases = 8;

Pieces slabs_for(int64_t channels, int64_t taps, int64_t depth) {
  const int64_t most = std::max<int64_t>(depth / std::max<int64_t>(taps, 1), 1);
  if (channels <= most * 3 / 2) return {channels, channels};
  return most >= kLineFloats / 2
             ? Pieces::even(channels, round_up(most - kLineFloats / 2 + 1, kLineFloats), kLineFloats)
             : Pieces::even(channels, most, 1);
}

}  // namespace

TiledKernel::TiledKernel(const Problem& problem, const Microkernels& isa, PhaseForm form, const Shape& shape)
    : problem_(problem),
      isa_(isa),
      lowering_(problem, form, std::max(kUnitColumns / shape.blocks.size, kLeastUnitPhases), shape.fold),
      layout_(problem, lowering_, shape.blocks,
              shape.in_slabs ? slabs_for(problem.in_channels, lowering_.most_taps, kDepth)
                             : Pieces{problem.in_channels, problem.in_channels},
              shape.panels),
      halo_(lowering_, shape.strided_window),
      unit_phases_(lowering_.units[0].phases),
      writes_plainly_(writes_plainly(problem)) {
  const auto& axes = lowering_.axes;
  grid_.extent = {layout_.groups * layout_.blocks.count() * std::ssize(lowering_.units), problem.batch,
                  axes[0].positions, axes[1].positions, axes[2].positions};
  // Neither the lanewise microkernel nor a short sum has time to spare for prefetching.
  constexpr int64_t kLeastTerms = 32;
  prefetches_ = layout_.panels.most_granules > 1 && lowering_.most_taps * problem_.in_channels >= kLeastTerms &&
                is_worth_prefetching(problem_);
  output_steps_[kImages] = problem.y.batch_stride;
  for (int i = 0; i < kAxes; ++i)
    output_steps_[kZ + i] = axes[i].positions > 1 ? axes[i].out_step * problem.y.stride[i] : 0;
  for (const Product& product : lowering_.products) {
    if (product.taps == 0 ||
        (product.phases > 1 && (problem.y.stride[2] != shape.blocks.total || shape.blocks.count() > 1)))
      writes_plainly_ = false;
    auto kind =
        std::ranges::find_if(kinds_, [&](Kind k) { return k.phases == product.phases && k.taps == product.taps; });
    if (kind == kinds_.end()) kind = kinds_.insert(kind, {0, product.phases, product.taps});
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
  return {column.group * problem_.in_channels, problem_.in_channels};
}

double TiledKernel::groups_in(const Index5& size) const {
  return std::max(1.0, real(size[kColumns]) * real(layout_.groups) / real(grid_.extent[kColumns]));
}

double TiledKernel::stage_cycles(const Index5& size, bool channels_last, int64_t channels) const {
  const HaloAxis& x = halo_.axis(2);
  const double length = real(x.extent(size[kX])) / real(x.segment_count(size[kX]));
  const Steps steps = row_steps(problem_.x, x.source_step(size[kX]));
  return halo_.pixels(size) / length * move_cycles(isa_.lanes, steps, channels_last, length, real(channels));
}

double TiledKernel::store_cycles(const Index5& size, bool channels_last) const {
  const double run = unit_phases_ == lowering_.axes[2].out_step ? real(size[kX]) : 1;
  double pixels = run * real(unit_phases_), channels = real(layout_.blocks.size);
  if (channels_last && problem_.y.channel_stride == 1 && problem_.y.stride[2] == layout_.blocks.size)
    channels *= pixels, pixels = 1;
  return real(positions_in(size)) / run *
         move_cycles(isa_.lanes, row_steps(problem_.y), channels_last, pixels, channels);
}

double TiledKernel::weight_bytes(const Index5& size) const {
  return real(layout_.floats()) * sizeof(float) * real(size[kColumns]) / real(grid_.extent[kColumns]);
}

double TiledKernel::task_cycles(const Index5& size, int64_t scratch_bytes) const {
  const Demand need = demand(size);
  // Beside the tile and the sums: a line of interleaved sums, two tables of rows, the queue and some padding.
  constexpr double kSlackBytes = 1024;
  const double lines_bytes = prefetches_ ? LineQueue::kCapacity * sizeof(char*) : 0;
  const double tile_bytes = need.tile_floats * sizeof(float), sum_bytes = need.sum_floats * sizeof(float);
  if (tile_bytes + 2 * sum_bytes + 16 * real(positions_in(size)) + lines_bytes + kSlackBytes > real(scratch_bytes))
    return kDoesNotFit;
  const double outputs = real(positions_in(size)) * real(size[kColumns] * unit_phases_) * real(layout_.blocks.size);
  // Blocks of channels write pieces of each pixel, which is slower once the pixels leave the cache in between.
  const double pixel_bytes = real(positions_in(size)) * real(unit_phases_) * real(layout_.blocks.total) * sizeof(float);
  const double scatter =
      layout_.blocks.count() > 1 && problem_.y.channel_stride == 1 ? 1 + overflow(4 * pixel_bytes) / 2 : 1;
  const double moved = (need.input_floats + outputs * scatter) * (problem_.x.dtype == DType::float32 ? 4 : 2);
  const double weights = weight_bytes(size), footprint = problem_.least_bytes();
  // The tile shares the cache with the sums, the rows of y and the next tile's input. What overflows is fetched again
  // for each column, and weights that do not fit beside all this for each task.
  const double written = writes_plainly_ ? sum_bytes : 2 * sum_bytes;
  const double held = tile_bytes + written + std::min(need.input_floats, need.tile_floats) * sizeof(float);
  const double spilled = (overflow(held) + 2 * overflow(held / 3)) * (tile_bytes + written) * real(size[kColumns] + 1);
  const double memory = fetch_cycles(moved + overflow(held + weights) * weights, footprint);
  return rates().task + overlapped(need.cycles, memory) + fetch_cycles(spilled, 0);
}

Grid TiledKernel::search(int workers, int64_t scratch_bytes) const {
  return search_grid(grid_.extent, workers, [&](const Index5& size) { return task_cycles(size, scratch_bytes); });
}

void TiledKernel::settle(Target target) {
  const Target rated = target;
  const double cycles = grid_.cycles + pack_cycles(problem_, target, real(layout_.floats()));
  if (grid_.cycles < rates().wake) target.workers = 1;
  const int workers = target.workers;
  const auto room = static_cast<int64_t>(std::min<size_t>(target.workspace_limit / workers, kMaxScratchBytes));
  if (workers != kRatedWorkers || room < kMaxScratchBytes) {
    if (const Grid grid = search(workers, room); grid.cycles < kDoesNotFit) grid_ = grid;
  }
  const Index5 size = grid_.largest();
  streams_weights_ = weight_bytes(size) > cache_budget() / 2 || grid_.parts[kColumns] > workers;
  halo_.settle(size);
  ScratchLayout scratch;
  lines_ = scratch.add<const char*>(prefetches_ ? LineQueue::kCapacity : 0);
  prepare(size, scratch);
  schedule_ = Schedule(grid_.tasks(), target, scratch.bytes());
  seconds_ = estimated_seconds(cycles, rated, schedule_);
}

Kernel::Needs TiledKernel::needs() const {
  const Index5 size = grid_.largest();
  return {.estimated_seconds = seconds_,
          .workspace_bytes = schedule_.workspace_bytes(),
          .packed_bytes = static_cast<size_t>(layout_.floats()) * sizeof(float),
          .packed_format = layout_.format(lowering_),
          .detail = cat(isa_.name, lowering_.form == PhaseForm::shifted ? ", shifted phases, " : ", ", grid_.tasks(),
                        " tasks of ", size[kImages], "x", size[kZ], "x", size[kY], "x", size[kX], " positions by ",
                        size[kColumns], " blocks of ", unit_phases_ * layout_.blocks.size, " columns")};
}

float* TiledKernel::plain_output(const Work& work, const Column& column) const {
  const std::optional<int64_t> offset = writes_plainly_ ? output_offset(work, column) : std::nullopt;
  return offset ? static_cast<float*>(work.args.y) + *offset : nullptr;
}

std::optional<int64_t> TiledKernel::output_offset(const Work& work, const Column& column) const {
  Index3 at{};
  for (int i = 0; i < kAxes; ++i) {
    const LoweredAxis& axis = lowering_.axes[i];
    at[i] = work.box.first[kZ + i] * axis.out_step + axis.phases[column.unit.phase[i]].first_output;
    const int64_t end = at[i] + (work.box.size[kZ + i] - 1) * axis.out_step + (i == 2 ? column.unit.phases : 1);
    if (at[i] < 0 || end > problem_.axes[i].out) return std::nullopt;
  }
  return problem_.y.offset(work.box.first[kImages], column.first_channel, at);
}

void TiledKernel::store_sums(const Work& work, const Column& column, const float* sums, int64_t pitch) const {
  const int64_t line_pixels = work.box.size[kX] * column.unit.phases;
  for_each_output(work.box, column, [&](const Row& row, int64_t line, int64_t pixel) {
    work.io.store(row, sums + (line * line_pixels + pixel) * pitch, {pitch, 1});
  });
}

void TiledKernel::run_task(const RunArgs& args, int64_t task, char* scratch) const {
  Work work{args, {problem_, isa_, args}, scratch, LineQueue(lines_.in(scratch)), grid_.box(task)};
  const int64_t end = work.box.first[kColumns] + work.box.size[kColumns];
  for (int64_t index = work.box.first[kColumns]; index < end; ++index) {
    const Column current = column(index);
    int64_t terms = 0;
    for (const Product& product : lowering_.products_of(current.unit))
      terms += product.taps * problem_.in_channels * layout_.panels.padded(product.phases * current.channels);
    work.queue.restart(terms);
    if (prefetches_) {
      for_each_output(work.box, current, [&](const Row& row, auto...) { work.io.expect_store(row, work.queue); });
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
  schedule_.run(args, [&](int64_t task, char* scratch) { run_task(args, task, scratch); });
}

}  // namespace tilefold::cpu

#include "cpu/gradient/reduction.hpp"

#include <cstring>
#include <utility>

namespace tilefold::cpu::gradient {
namespace {

// One cut has to serve every machine, so it is rated on several. A share weighs the cycles of all of a machine's
// threads.
struct Machine {
  int64_t workers;
  double share;
};
constexpr std::array<Machine, 3> kMachines{{{kRatedWorkers, 0.88}, {16, 0.1}, {64, 0.02}}};
// Shorter tasks than this gain nothing from further threads.
constexpr double kLeastTaskCycles = 50000;
constexpr size_t kMostPartialBytes = 16 << 20;
// Cycles to clear a sum, to keep a split's result and add it up later, and to round a result into w.
constexpr double kPerClearedFloat = 0.12, kPerPartialFloat = 0.5, kPerWrittenFloat = 0.8;
// Floats that a thread adds over all splits at a time.
constexpr int64_t kSliceFloats = 2048;

// With a vector's slack, since stores read whole ones.
int64_t slab_floats(const Work& work) { return round_up(work.result_floats, 16) + 16; }

// Tiles that overhang y multiply zeros by what follows in x. That must be padding, and not pixels that no tap reads.
Problem without_unread(Problem problem) {
  for (Axis& a : problem.axes)
    a.in = std::clamp<int64_t>((a.out - 1) * a.stride + (a.kernel - 1) * a.dilation - a.pad + 1, 0, a.in);
  return problem;
}

}  // namespace

Splitting split_work(const Work& work, size_t most_bytes) {
  const double per_run = work.condense_cycles + kPerClearedFloat * real(work.sum_floats);
  const double per_split = rates().task + per_run + kPerPartialFloat * real(work.result_floats);
  const auto room = static_cast<int64_t>(std::min(most_bytes, kMostPartialBytes) / sizeof(float));
  const int64_t most = std::clamp<int64_t>(room / slab_floats(work) / work.blocks, 1, work.tiles);
  const double writing = kPerWrittenFloat * real(work.result_floats * ceil_div(work.blocks, kRatedWorkers));
  Splitting best{1, kDoesNotFit};
  for (int64_t wanted = 1; wanted <= kMachines.back().workers && wanted < 2 * most; wanted *= 2) {
    const int64_t splits = std::min(wanted, most), tasks = work.blocks * splits;
    const double tiles = real(work.tiles) / real(splits);
    const double task = tiles * work.tile_cycles + (std::ceil(tiles / kTilesInRun) - 1) * per_run +
                        (splits > 1 ? per_split : rates().task + per_run);
    const double useful = std::max<double>(real(tasks) * task / kLeastTaskCycles, kRatedWorkers);
    double cycles = writing + rates().wake * (splits > 1 ? 2 : 1);
    for (const Machine& machine : kMachines) {
      const double workers = std::floor(std::min(real(machine.workers), useful));
      cycles += machine.share * std::ceil(real(tasks) / workers) * task * workers / kRatedWorkers;
    }
    if (cycles < best.cycles) best = {splits, cycles};
  }
  return best;
}

int64_t even_part(int64_t total, int64_t most, int64_t unit) {
  if (most < unit) unit = 1;
  const int64_t parts = ceil_div(total, std::max<int64_t>(most / unit, 1) * unit);
  return std::min(round_up(ceil_div(total, parts), unit), total);
}

LoadCost load_cost(const Problem& problem, const Microkernels& isa, Steps steps, bool tile_channels_last, double rows,
                   double pixels, double channels) {
  const auto size = real(static_cast<int64_t>(element_bytes(problem.x.dtype)));
  // Whole lines are fetched for a few of a pixel's channels.
  const double pixel_bytes = std::max(channels * size, std::min(real(std::abs(steps.pixel)) * size, real(kLineBytes)));
  // With neither step 1, a vector is put together element by element, through memory.
  const double gathering = steps.pixel != 1 && steps.channel != 1 ? 2 : 1;
  return {gathering * rows * move_cycles(isa.lanes, steps, tile_channels_last, pixels, channels),
          fetch_cycles(rows * pixels * pixel_bytes, problem.least_bytes())};
}

void Source::load_members(const Row& row, int64_t members, float* tile, int64_t pixel_step, int64_t member_step) const {
  if (members == 1) return load(row, tile, {pixel_step, 1});
  // Each member is a tensor of its own, whose channels are the groups.
  Problem spaced = viewed_;
  spaced.x.channel_stride *= members;
  RunArgs shifted = given_;
  Row groups = row;
  groups.first_channel /= members;
  const int64_t member_bytes = viewed_.x.channel_stride * static_cast<int64_t>(element_bytes(viewed_.x.dtype));
  for (int64_t member = 0; member < members; ++member) {
    shifted.x = static_cast<const char*>(given_.x) + member * member_bytes;
    TensorIo(spaced, kernels_, shifted).load(groups, tile + member * member_step, {pixel_step, 1});
  }
}

ReductionKernel::ReductionKernel(const Problem& problem, const Microkernels& isa)
    : problem_(without_unread(problem)), isa_(isa), y_as_input_(problem) {
  y_as_input_.x = problem.y;
  for (Axis& axis : y_as_input_.axes) axis.in = axis.out;
}

void ReductionKernel::settle(const Work& work, const Target& target, std::string detail) {
  work_ = work;
  sums_ = scratch_.add<float>(work.sum_floats);
  if (work.tiles > kTilesInRun) total_ = scratch_.add<float>(work.result_floats);
  const Splitting splitting = split_work(work, target.workspace_limit / 2);
  splits_ = splitting.splits;
  Target left = target;
  left.workspace_limit -= std::min(left.workspace_limit, partial_bytes());
  schedule_ = Schedule(work.blocks * splits_, left, scratch_.bytes());
  seconds_ = estimated_seconds(splitting.cycles, target, schedule_);
  detail_ = cat(detail, ", ", work.blocks, " blocks by ", splits_, " splits of ", work.tiles, " tiles");
}

size_t ReductionKernel::partial_bytes() const {
  if (splits_ == 1) return 0;
  return round_up(splits_ * work_.blocks * slab_floats(work_) * int64_t{sizeof(float)}, kBufferAlignment);
}

Kernel::Needs ReductionKernel::needs() const {
  return {.estimated_seconds = seconds_,
          .workspace_bytes = partial_bytes() + schedule_.workspace_bytes(),
          .detail = detail_};
}

void ReductionKernel::clear(int64_t /*block*/, float* sums) const {
  std::memset(sums, 0, work_.sum_floats * sizeof(float));
}

void ReductionKernel::run_task(const Sources& sources, const WeightGradientArgs& args, int64_t task,
                               char* scratch) const {
  const int64_t block = task % work_.blocks, split = task / work_.blocks;
  const int64_t first = share_start(work_.tiles, splits_, split), end = share_start(work_.tiles, splits_, split + 1);
  float* sums = sums_.in(scratch);
  float* total = splits_ > 1 ? static_cast<float*>(args.workspace) + task * slab_floats(work_) : total_.in(scratch);
  for (int64_t tile = first; tile < end; tile += kTilesInRun) {
    clear(block, sums);
    const float* result = sum_tiles(sources, block, tile, std::min(tile + kTilesInRun, end), sums, scratch);
    if (splits_ == 1 && work_.tiles <= kTilesInRun) return write(block, result, args.w);
    if (tile == first) {
      std::memcpy(total, result, work_.result_floats * sizeof(float));
    } else {
      isa_.accumulate({result, 0, total, 0, 1, work_.result_floats});
    }
  }
  if (splits_ == 1) write(block, total, args.w);
}

void ReductionKernel::add_splits(const WeightGradientArgs& args) const {
  auto* partials = static_cast<float*>(args.workspace);
  const int64_t slab = slab_floats(work_), split_step = work_.blocks * slab;
  const int64_t slices = ceil_div(work_.result_floats, kSliceFloats);
  const double floats = real(work_.blocks * work_.result_floats);
  Executor& executor = *args.context.executor;
  run_evenly(executor, work_.blocks * slices, floats * real(splits_) * kPerPartialFloat / 2, [&](int64_t task) {
    const Range slice(task % slices, kSliceFloats, work_.result_floats);
    float* to = partials + task / slices * slab + slice.first;
    isa_.accumulate({to + split_step, split_step, to, 0, splits_ - 1, slice.count});
  });
  run_evenly(executor, work_.blocks, floats * kPerWrittenFloat,
             [&](int64_t block) { write(block, partials + block * slab, args.w); });
}

void ReductionKernel::run(const WeightGradientArgs& args) const {
  const RunArgs x{args.x,      nullptr, nullptr, nullptr, static_cast<char*>(args.workspace) + partial_bytes(),
                  args.context};
  RunArgs y = x;
  y.x = args.y;
  const Sources sources{{problem_, isa_, x}, {y_as_input_, isa_, y}};
  schedule_.run(x, [&](int64_t task, char* scratch) { run_task(sources, args, task, scratch); });
  if (splits_ > 1) add_splits(args);
}

void ReductionKernel::store(const float* result, Extent lanes, Extent inputs, int64_t tap_step, void* w,
                            int64_t offset) const {
  // Axes that follow each other in both the result and w become one, and the closest in w goes with the lanes.
  std::array<Extent, kAxes + 1> axes{inputs};
  for (int i = kAxes - 1; i >= 0; --i) {
    axes[i + 1] = {problem_.axes[i].kernel, tap_step, problem_.w.stride[i]};
    tap_step *= problem_.axes[i].kernel;
  }
  const auto distance = [](const Extent& axis) { return axis.count > 1 ? std::abs(axis.w_step) : INT64_MAX; };
  std::ranges::sort(axes, {}, distance);
  Extent& rows = axes[0];
  for (Extent& axis : std::span(axes).subspan(1)) {
    if (axis.step == rows.step * rows.count && axis.w_step == rows.w_step * rows.count)
      rows.count *= std::exchange(axis.count, 1);
  }
  const auto size = static_cast<int64_t>(element_bytes(problem_.w.dtype));
  for (int64_t i = 0; i < axes[1].count * axes[2].count * axes[3].count; ++i) {
    int64_t from = 0, to = offset, rest = i;
    for (const Extent& axis : std::span(axes).subspan(1)) {
      from += rest % axis.count * axis.step;
      to += rest % axis.count * axis.w_step;
      rest /= axis.count;
    }
    isa_.store({.dtype = problem_.w.dtype,
                .tile = result + from,
                .tile_steps = {rows.step, 1},
                .y = static_cast<char*>(w) + to * size,
                .y_steps = {rows.w_step, lanes.w_step},
                .residual = nullptr,
                .residual_steps = {},
                .pixels = rows.count,
                .channels = lanes.count,
                .scale = 1,
                .activation = {}});
  }
}

}  // namespace tilefold::cpu::gradient

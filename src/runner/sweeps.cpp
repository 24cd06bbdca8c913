// Plans and runs the tiles of a sweep. Each kind of tile has a runner of its own, and they take turns in the sweep's
// scratch: first the packed weights that the kind's tiles share, and then the arena of one tile.
#include <algorithm>
#include <atomic>
#include <exception>

#include "core/integer.hpp"
#include "core/jobs.hpp"
#include "dispatch/addresses.hpp"
#include "dispatch/backends.hpp"
#include "graph/tiling/sweep.hpp"
#include "plan/algorithm.hpp"
#include "runner/runner.hpp"

namespace tilefold {
namespace {

// An input is steady if all tiles read the same window of it.
std::vector<bool> steady_buffers(const graph::TileKind& kind) {
  std::vector<bool> steady(kind.buffers.size());
  for (size_t buffer = 0; buffer < kind.buffers.size(); ++buffer) {
    steady[buffer] = std::ranges::all_of(
        kind.offsets, [&](const std::vector<int64_t>& offsets) { return offsets[buffer] == kind.offsets[0][buffer]; });
  }
  return steady;
}

class OneThread final : public Executor {
 public:
  [[nodiscard]] int concurrency() const override { return 1; }
  void run(int count, Job job, void* state) override {
    for (int index = 0; index < count; ++index) job(state, index);
  }
};

}  // namespace

void Runner::plan_sweep(const graph::Sweep& sweep, const Context& context, size_t most_packed_bytes,
                        Prepared& made) const {
  OneThread alone;
  const bool side_by_side = sweep.how == graph::Tiles::side_by_side;
  if (side_by_side) made.lanes = static_cast<int>(std::min<int64_t>(target_for(device_, context).workers, sweep.tiles));
  int64_t lane_bytes = 0;
  for (const graph::TileKind& kind : *sweep.kinds) {
    Setup setup{.pool = graph::Pool::arena, .most_packed_bytes = most_packed_bytes};
    if (sweep.how != graph::Tiles::pack_each && kind.offsets.size() > 1) setup.steady = steady_buffers(kind);
    made.kinds.push_back(Runner(kind.schedule, device_, side_by_side ? Context{&alone} : context, setup));
    lane_bytes = std::max(
        lane_bytes, static_cast<int64_t>(made.kinds.back().steady_bytes_) + made.kinds.back().memory_.arena_bytes);
  }
  made.scratch_bytes = made.lanes * round_up(lane_bytes, kBufferAlignment) + kBufferAlignment - 1;
}

const Runner* Runner::usual_tile(size_t step) const {
  const auto* sweep = std::get_if<graph::Sweep>(&schedule_.steps.at(step));
  if (sweep == nullptr) return nullptr;
  const auto usual = std::ranges::max_element(*sweep->kinds, {}, [](const auto& kind) { return kind.offsets.size(); });
  return &steps_[step].kinds[usual - sweep->kinds->begin()];
}

void Runner::run_sweep(const graph::Sweep& sweep, const Prepared& step, std::span<void* const> wholes, char* scratch,
                       const Context& context) {
  // Tiles are numbered kind by kind.
  std::atomic<size_t> next = 0;
  const auto take_tiles = [&](char* own, const Context& within) {
    size_t tile = next++, before = 0;
    for (size_t number = 0; number < step.kinds.size(); ++number) {
      const graph::TileKind& kind = (*sweep.kinds)[number];
      for (bool packs = true; tile < before + kind.offsets.size(); tile = next++, packs = false)
        step.kinds[number].run_tile(kind, tile - before, packs, wholes, own, within);
      before += kind.offsets.size();
    }
  };
  if (sweep.how != graph::Tiles::side_by_side) return take_tiles(scratch, context);
  const size_t lane_bytes = (step.scratch_bytes - (kBufferAlignment - 1)) / step.lanes;
  std::vector<std::exception_ptr> errors(std::min(step.lanes, context.executor->concurrency()));
  run_jobs(*context.executor, static_cast<int>(errors.size()), [&](int lane) {
    try {
      OneThread alone;
      take_tiles(scratch + lane * lane_bytes, {&alone});
    } catch (...) {  // which a job must not pass on
      errors[lane] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

void Runner::run_tile(const graph::TileKind& kind, size_t tile, bool packs, std::span<void* const> wholes,
                      char* scratch, const Context& context) const {
  char* arena = scratch + steady_bytes_;
  std::vector<void*> buffers(memory_.buffers.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    buffers[i] = i < kind.buffers.size() ? static_cast<char*>(wholes[kind.buffers[i]]) + kind.offsets[tile][i]
                                         : arena + memory_.buffers[i].offset;
  }
  for (size_t at = 0; at < steps_.size(); ++at) {
    const Prepared& step = steps_[at];
    const Buffer own{step.scratch_bytes > 0 ? arena + memory_.turns[at].scratch.offset : nullptr, step.scratch_bytes};
    if (step.pass) {
      step.pass->run(buffers, aligned_start(own, own.bytes, "workspace"), context);
      continue;
    }
    const Plan& plan = step.layer->plan;
    const auto& conv = std::get<graph::ConvStep>(schedule_.steps[at]);
    const ConvTensors tensors = tensors_of(conv, *step.layer, buffers);
    const TailSlots tail = tail_of(conv, *step.layer, buffers);
    if (!step.packed_at) {
      pack_and_run(plan, tensors, context, own, &tail);
      continue;
    }
    const Buffer packed{scratch + *step.packed_at, plan.info().packed_bytes};
    if (packs) plan.pack(tensors, packed, context);
    PlanSteps::run(plan, tensors, packed, own, context, &tail);
  }
}

}  // namespace tilefold

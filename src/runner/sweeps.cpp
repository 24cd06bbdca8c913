// Plans and runs the tiles of a sweep. Each kind of tile has a runner of its own, and they take turns in the sweep's
// scratch: first the packed weights that the kind's tiles share, and then the arena of one tile.
#include <algorithm>

#include "dispatch/addresses.hpp"
#include "graph/tiling/sweep.hpp"
#include "plan/algorithm.hpp"
#include "runner/runner.hpp"

namespace tilefold {
namespace {

// An input is steady if all tiles read the same window of it, and so is what passes make of such inputs alone.
std::vector<bool> steady_buffers(const graph::TileKind& kind) {
  std::vector<bool> steady(kind.schedule.buffer_bytes.size(), true);
  for (size_t buffer = 0; buffer < kind.buffers.size(); ++buffer) {
    steady[buffer] = std::ranges::all_of(
        kind.offsets, [&](const std::vector<int64_t>& offsets) { return offsets[buffer] == kind.offsets[0][buffer]; });
  }
  for (const graph::Step& step : kind.schedule.steps) {
    if (std::ranges::all_of(graph::buffers_of(step), [&](int buffer) { return bool{steady[buffer]}; })) continue;
    if (const auto* conv = std::get_if<graph::ConvStep>(&step)) {
      steady[conv->y.buffer] = false;
      continue;
    }
    const auto& pass = std::get<graph::Pass>(step);
    for (const graph::Store& store : pass.stores) steady[store.access.buffer] = false;
    if (pass.moments) steady[pass.moments->mean_buffer] = steady[pass.moments->variance_buffer] = false;
  }
  return steady;
}

}  // namespace

void Runner::plan_sweep(const graph::Sweep& sweep, const Context& context, Prepared& made) const {
  for (const graph::TileKind& kind : *sweep.kinds) {
    Setup setup{.pool = graph::Pool::arena};
    if (sweep.keeps_packed && kind.offsets.size() > 1) setup.steady = steady_buffers(kind);
    made.kinds.push_back(Runner(kind.schedule, device_, context, setup));
    const Runner& runner = made.kinds.back();
    made.scratch_bytes =
        std::max(made.scratch_bytes, runner.steady_bytes_ + runner.memory_.arena_bytes + kBufferAlignment - 1);
  }
}

void Runner::run_tiles(const graph::TileKind& kind, std::span<void* const> wholes, char* scratch,
                       const Context& context) const {
  char* arena = scratch + steady_bytes_;
  std::vector<void*> buffers(memory_.buffers.size());
  for (size_t i = kind.buffers.size(); i < buffers.size(); ++i) buffers[i] = arena + memory_.buffers[i].offset;
  for (const std::vector<int64_t>& offsets : kind.offsets) {
    for (size_t i = 0; i < offsets.size(); ++i) buffers[i] = static_cast<char*>(wholes[kind.buffers[i]]) + offsets[i];
    for (size_t at = 0; at < steps_.size(); ++at) {
      const Prepared& step = steps_[at];
      const Buffer own{step.scratch_bytes > 0 ? arena + memory_.turns[at].scratch.offset : nullptr, step.scratch_bytes};
      if (step.pass) {
        step.pass->run(buffers, aligned_start(own, own.bytes, "workspace"), context);
        continue;
      }
      const Plan& plan = step.layer->plan;
      const ConvTensors tensors = tensors_of(std::get<graph::ConvStep>(schedule_.steps[at]), *step.layer, buffers);
      if (!step.packed_at) {
        pack_and_run(plan, tensors, context, own);
        continue;
      }
      const Buffer packed{scratch + *step.packed_at, plan.info().packed_bytes};
      if (&offsets == kind.offsets.data()) plan.pack(tensors, packed, context);
      plan.run(tensors, packed, own, context);
    }
  }
}

}  // namespace tilefold

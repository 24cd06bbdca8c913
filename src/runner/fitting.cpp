// Finds the schedule that keeps a limit on memory. The search goes by estimates, and only kernels know what they need.
// So each schedule that it proposes is planned, and one that turns out too large tightens the search.
#include <algorithm>
#include <utility>

#include "arch/cpu.hpp"
#include "arch/gpu.hpp"
#include "dispatch/backends.hpp"
#include "graph/tiling/search.hpp"
#include "runner/runner.hpp"

namespace tilefold {
namespace {

// The leanest plan may be estimated to take a fiftieth more than the least, which spares it needlessly small tiles.
constexpr int64_t kSlackDivisor = 50;

// A CPU is taken to have this many cores, so that neither a plan nor its result depends on the threads.
constexpr double kNominalCores = 8;
// A GPU's last blocks leave it partly idle for about this many launches' time.
constexpr double kLaunchesInAStep = 4;

graph::Speeds speeds_of(Device device, const Context& context) {
  if (device.kind == DeviceKind::cpu) {
    const cpu::Rates& rates = cpu::this_cpu().rates;
    return {kNominalCores * 4 * rates.pipe_lanes * rates.cycles_per_second,
            kNominalCores * rates.memory.main_rate * rates.cycles_per_second,
            kNominalCores * rates.wake / rates.cycles_per_second};
  }
  const Target target = target_for(device, context);
  const cuda::GpuArch& arch = cuda::gpu_arch(target.compute_capability);
  return {2 * arch.mma_products * target.workers * arch.cycles_per_second,
          arch.memory_bytes_per_cycle * arch.cycles_per_second,
          kLaunchesInAStep * arch.halo.launch / arch.cycles_per_second};
}

// A tile may need a pass to move a value, and a pass holds only 24 bits.
bool can_be_tiled(const graph::Graph& graph) {
  for (graph::Id id = 0; id < graph.size(); ++id) {
    if (graph[id].dtype == DType::int32 && !graph[id].as<graph::Input>()) return false;
  }
  return true;
}

}  // namespace

class Runner::Fitting {
 public:
  Fitting(const graph::Graph& graph, std::span<const graph::Output> outputs, Device device, const Context& context,
          std::span<const int> frozen)
      : graph_(graph), outputs_(outputs), device_(device), context_(context), frozen_(frozen) {}

  [[nodiscard]] Runner unlimited() const {
    return {graph::make_schedule(graph_, outputs_), device_, context_, frozen_};
  }

  Runner within(const MemoryLimit& limit) {
    note_released(limit.released);
    Runner runner = fit(limit.bytes);
    const int64_t peak = runner.memory_.peak_bytes;
    require(peak <= limit.bytes || !limit.refuses, "memory_limit is ", limit.bytes, " bytes, but must be at least ",
            peak, " for this graph and these inputs");
    if (peak <= limit.bytes) runner.compile();
    return runner;
  }

 private:
  void note_released(std::span<const int> inputs) {
    released_.resize(graph_.inputs());
    for (graph::Id id = 0; id < graph_.size(); ++id) {
      const auto* input = graph_[id].as<graph::Input>();
      if (input != nullptr && std::ranges::count(inputs, input->index) > 0)
        released_[input->index] = graph_[id].bytes();
    }
  }

  [[nodiscard]] Runner plan(graph::Schedule schedule) const {
    return {std::move(schedule), device_, context_, Setup{frozen_, graph::Pool::blocks, released_}};
  }

  [[nodiscard]] Runner fit(int64_t bytes) const {
    Runner whole = plan(graph::make_schedule(graph_, outputs_));
    if (whole.memory_.peak_bytes <= bytes || !can_be_tiled(graph_)) return whole;
    const graph::Outline outline(graph_, outputs_);
    const auto scratch_of = [&](const graph::ConvStep& step) {
      const Layer layer = whole.plan_layer(step, context_, frozen_);
      const AlgorithmInfo& info = layer.plan.info();
      return graph::Scratch{static_cast<int64_t>(info.packed_bytes), static_cast<int64_t>(info.workspace_bytes),
                            layer.kept_as.has_value()};
    };
    const graph::Costs costs(outline, speeds_of(device_, context_), scratch_of, released_);
    const auto plan_for = [&](int64_t estimate) {
      return plan(graph::make_schedule(outline, graph::fastest_within(costs, estimate).value()));
    };
    const int64_t least = graph::least_bytes(costs), leanest = least + least / kSlackDivisor;
    // Each miss takes a longer step, so there are few.
    for (int64_t estimate = bytes, step = 0; estimate > leanest && graph::fastest_within(costs, estimate);
         estimate -= step) {
      Runner runner = plan_for(estimate);
      if (runner.memory_.peak_bytes <= bytes) return runner;
      step = std::max({2 * step, runner.memory_.peak_bytes - bytes, (bytes - leanest) / 32});
    }
    Runner lean = plan_for(graph::fastest_within(costs, leanest) ? leanest : least);
    return std::move(lean.memory_.peak_bytes < whole.memory_.peak_bytes ? lean : whole);
  }

  const graph::Graph& graph_;
  std::span<const graph::Output> outputs_;
  Device device_;
  const Context& context_;
  std::span<const int> frozen_;
  std::vector<int64_t> released_;
};

Runner::Runner(const graph::Graph& graph, std::span<const graph::Output> outputs, Device device, const Context& context,
               std::span<const int> frozen, const std::optional<MemoryLimit>& limit)
    : Runner(limit ? Fitting(graph, outputs, device, context, frozen).within(*limit)
                   : Fitting(graph, outputs, device, context, frozen).unlimited()) {}

}  // namespace tilefold

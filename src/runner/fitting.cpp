// Decides whether a graph runs in tiles: to keep a limit on memory or, on the CPU, for speed.
//
// The search goes by estimates, and only kernels know what they need. So under a limit each schedule that it proposes
// is planned, and one that turns out too large tightens the search.
#include <algorithm>
#include <utility>

#include "arch/cpu.hpp"
#include "cuda/runtime/chip.hpp"
#include "dispatch/backends.hpp"
#include "graph/tiling/search.hpp"
#include "runner/runner.hpp"

namespace tilefold {
namespace {

// The leanest plan may be estimated to take a fiftieth more than the least, which spares it needlessly small tiles.
constexpr int64_t kSlackDivisor = 50;

// A CPU's fastest algorithms pack a layer's weights into several times their size. A limit first grants a layer half of
// itself for them, and after each miss a quarter as much, down to this.
constexpr size_t kLeastPackedBytes = 4 << 20;

// A CPU is taken to have this many cores, so that neither a plan nor its result depends on the threads.
constexpr int kNominalCores = 8;
// A GPU's last blocks leave it partly idle for about this many launches' time.
constexpr double kLaunchesInAStep = 4;
// Tiles must be estimated to save this share of a run, and to repay their planning in one run on one core.
constexpr double kLeastGain = 0.02, kPlanningSecondsPerNode = 10e-6;
// Winograd's weights are about three times the plain ones, and only narrow layers keep theirs so.
constexpr int64_t kMostTransformedBytes = 1 << 20;
// No graph is searched for speed unless one of its convolutions writes this much.
constexpr int64_t kLeastBytesForSpeed = 4 << 20;

graph::Speeds speeds_of(Device device, const Context& context) {
  if (device.kind == DeviceKind::cpu) {
    const cpu::Rates& rates = cpu::this_cpu().rates;
    const double cycles_per_second = kNominalCores * rates.cycles_per_second;
    // Two pipes each multiply and add, and Winograd spares about half of the products. A step wakes the cores, and
    // waits as long again for the last of them.
    return {8 * rates.pipe_lanes * cycles_per_second, rates.memory.main_rate * cycles_per_second,
            2 * rates.wake / rates.cycles_per_second, kNominalCores, cpu::this_cpu().l2_bytes};
  }
  const Target target = target_for(device, context);
  const cuda::GpuArch& arch = cuda::chip_of(target);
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
    std::optional<graph::Schedule> faster = device_.kind == DeviceKind::cpu ? faster_in_tiles() : std::nullopt;
    return {faster ? std::move(*faster) : graph::make_schedule(graph_, outputs_), device_, context_, frozen_};
  }

  Runner within(const MemoryLimit& limit) {
    note_released(limit.released);
    Runner runner = plan(graph::make_schedule(graph_, outputs_));
    if (runner.memory_.peak_bytes > limit.bytes)
      runner = device_.kind == DeviceKind::cpu ? lean_and_tiled(limit.bytes) : tiled(limit.bytes, std::move(runner));
    const int64_t peak = runner.memory_.peak_bytes;
    require(peak <= limit.bytes || !limit.refuses, "memory_limit is ", limit.bytes, " bytes, but must be at least ",
            peak, " for this graph and these inputs");
    if (peak <= limit.bytes) runner.compile();
    return runner;
  }

 private:
  // Tiles keep a chain in a core's cache, and its arena small enough to stay mapped from one run to the next. No plan
  // of a kernel has a say here, since those depend on the threads.
  [[nodiscard]] std::optional<graph::Schedule> faster_in_tiles() const {
    bool outgrows_cache = false;
    for (graph::Id id = 0; id < graph_.size(); ++id)
      outgrows_cache |= graph_[id].as<graph::Convolution>() && graph_[id].bytes() >= kLeastBytesForSpeed;
    if (!outgrows_cache || !can_be_tiled(graph_)) return std::nullopt;
    const graph::Outline outline(graph_, outputs_);
    const auto scratch_of = [&](const graph::ConvStep& step) {
      const int64_t bytes = graph::Node{{}, step.w.dtype, step.w.shape}.bytes();
      return graph::Scratch{bytes + 2 * std::min(bytes, kMostTransformedBytes), 0,
                            std::ranges::count(frozen_, step.w.buffer) > 0};
    };
    const graph::Costs costs(outline, speeds_of(device_, context_), scratch_of, graph::Aim::speed);
    const cpu::Rates& rates = cpu::this_cpu().rates;
    const int64_t output_bytes = costs.held(outline.size()),
                  mapped_bytes = output_bytes + Memory::kMostLentBytes / 4 * 3;
    const auto mapping_seconds = [&](int64_t peak_bytes) {
      const auto floats =
          static_cast<double>(peak_bytes > mapped_bytes ? peak_bytes - output_bytes : 0) / sizeof(float);
      return floats * rates.pack.per_fresh_float / (kNominalCores * rates.cycles_per_second);
    };
    const graph::Costs::Way whole = costs.untiled(0, outline.size());
    const double whole_seconds = whole.seconds + mapping_seconds(whole.bytes);
    double to_beat =
        whole_seconds - std::max(kLeastGain * whole_seconds, kPlanningSecondsPerNode * graph_.size() / kNominalCores);
    std::optional<graph::Route> best;
    for (int64_t bytes = whole.bytes;; bytes = std::max(bytes / 4 * 3, mapped_bytes)) {
      std::optional<graph::Route> route = graph::fastest_within(costs, bytes);
      if (!route) break;
      if (const double seconds = route->seconds + mapping_seconds(bytes); seconds < to_beat)
        to_beat = seconds, best = std::move(route);
      if (bytes <= mapped_bytes) break;
    }
    return best ? std::optional(graph::make_schedule(outline, best->segments)) : std::nullopt;
  }

  void note_released(std::span<const int> inputs) {
    released_.resize(graph_.inputs());
    for (graph::Id id = 0; id < graph_.size(); ++id) {
      const auto* input = graph_[id].as<graph::Input>();
      if (input != nullptr && std::ranges::count(inputs, input->index) > 0)
        released_[input->index] = graph_[id].bytes();
    }
  }

  [[nodiscard]] Setup setup(std::span<const int> frozen) const {
    return {
        .frozen = frozen, .pool = graph::Pool::blocks, .released = released_, .most_packed_bytes = most_packed_bytes_};
  }

  [[nodiscard]] Runner plan(graph::Schedule schedule) const {
    return {std::move(schedule), device_, context_, setup(frozen_)};
  }

  // The last try is the same for every limit, so a limit of its peak is kept.
  Runner lean_and_tiled(int64_t bytes) {
    for (auto granted = static_cast<size_t>(std::max<int64_t>(bytes, 0)) / 2;; granted /= 4) {
      most_packed_bytes_ = std::max(granted, kLeastPackedBytes);
      Runner runner = tiled(bytes, plan(graph::make_schedule(graph_, outputs_)));
      if (runner.memory_.peak_bytes <= bytes || granted <= kLeastPackedBytes) return runner;
    }
  }

  // `best` begins as the plan with no tiles.
  [[nodiscard]] Runner tiled(int64_t bytes, Runner best) const {
    if (best.memory_.peak_bytes <= bytes || !can_be_tiled(graph_)) return best;
    const graph::Outline outline(graph_, outputs_);
    const auto scratch_of = [&](const graph::ConvStep& step) {
      const Layer whole = best.plan_layer(step, context_, setup(frozen_));
      const Plan packing = whole.kept_as ? best.plan_layer(step, context_, setup({})).plan : whole.plan;
      return graph::Scratch{static_cast<int64_t>(packing.info().packed_bytes),
                            static_cast<int64_t>(whole.plan.info().workspace_bytes), whole.kept_as.has_value()};
    };
    const graph::Costs costs(outline, speeds_of(device_, context_), scratch_of, graph::Aim::memory, released_);
    // Returns by how much the route misses the limit.
    const auto attempt = [&](const std::optional<graph::Route>& route) {
      if (!route) return bytes;
      Runner runner = plan(graph::make_schedule(outline, route->segments));
      const int64_t peak_bytes = runner.memory_.peak_bytes;
      if (peak_bytes < best.memory_.peak_bytes) best = std::move(runner);
      return peak_bytes - bytes;
    };
    const auto misses = [&] { return best.memory_.peak_bytes > bytes; };
    const int64_t least = graph::least_bytes(costs), leanest = least + least / kSlackDivisor;
    // Each miss takes a longer step, so there are few.
    for (int64_t estimate = bytes, step = 0; estimate > leanest && misses(); estimate -= step)
      step = std::max({2 * step, attempt(graph::fastest_within(costs, estimate)), (bytes - leanest) / 32});
    if (misses()) attempt(graph::fastest_within(costs, leanest));
    if (misses()) attempt(graph::thriftiest_within(costs, leanest));
    return best;
  }

  const graph::Graph& graph_;
  std::span<const graph::Output> outputs_;
  Device device_;
  const Context& context_;
  std::span<const int> frozen_;
  std::vector<int64_t> released_;
  size_t most_packed_bytes_ = kAnyBytes;
};

Runner::Runner(const graph::Graph& graph, std::span<const graph::Output> outputs, Device device, const Context& context,
               std::span<const int> frozen, const std::optional<MemoryLimit>& limit)
    : Runner(limit ? Fitting(graph, outputs, device, context, frozen).within(*limit)
                   : Fitting(graph, outputs, device, context, frozen).unlimited()) {}

}  // namespace tilefold

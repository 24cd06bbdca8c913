// Runs a graph's schedule on a device: plans and compiles its steps once, and then launches them in order.
#pragma once

#include <limits>

#include "graph/memory_plan.hpp"
#include "graph/pass_kernel.hpp"
#include "operators/packed_weights.hpp"
#include "runner/known_plans.hpp"

namespace tilefold {

/// What one run needs of its caller. Blocks are those of the memory plan.
class RunHost {
 public:
  struct Kept {
    PackedWeights* packed;
    uint64_t version;
    Allocator allocator;
  };

  virtual ~RunHost() = default;
  /// Memory of the block's size, aligned to 16 bytes at least, and valid in the order of the run's stream. The caller
  /// keeps the blocks of outputs.
  virtual void* take(int block) = 0;
  /// The run has no more use for this block, or input.
  virtual void give_back(int block) = 0;
  /// Asked about the inputs that were said to be frozen. `bias` is an input too, or negative.
  virtual Kept kept(int weights, int bias) = 0;
};

/// The most that a run may hold at once: its outputs, and all else that it takes from its host.
struct MemoryLimit {
  int64_t bytes;
  /// The dense inputs whose memory comes free when they are given back. From then on the run may hold that much more.
  std::vector<int> released{};
  /// What happens where no plan keeps the limit: an error, or else the leanest plan, whose peak is what would do.
  bool refuses = true;
};

/// Has no mutable state: many threads may run it at once.
class Runner {
 public:
  /// `frozen` lists the inputs whose packed weights the host keeps. All other weights are packed by each run. On CUDA
  /// the steps are planned and compiled side by side.
  Runner(graph::Schedule schedule, Device device, const Context& context, std::span<const int> frozen = {});
  /// Makes the schedule too, with tiles where the limit needs them. Tiles pack their weights themselves, frozen or not.
  Runner(const graph::Graph& graph, std::span<const graph::Output> outputs, Device device, const Context& context,
         std::span<const int> frozen = {}, const std::optional<MemoryLimit>& limit = {});

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const graph::Schedule& schedule() const { return schedule_; }
  [[nodiscard]] const graph::MemoryPlan& memory() const { return memory_; }
  /// The algorithm of a step that is a convolution, or null.
  [[nodiscard]] const AlgorithmInfo* algorithm(size_t step) const;
  /// What the commonest kind of tile runs in a step that is a sweep, or null.
  [[nodiscard]] const Runner* usual_tile(size_t step) const;

  /// Where a run has come to.
  struct Progress {
    size_t step = 0;
    std::vector<void*> blocks{}, buffers{};
    Memory arena{};  ///< the library's, unless the caller puts one here
  };

  /// Goes on for as long as the steps need no more than these first inputs: to the end, if they are all.
  void run(std::span<const void* const> inputs, RunHost& host, const Context& context, Progress& progress) const;

 private:
  class Fitting;

  static constexpr size_t kAnyBytes = std::numeric_limits<size_t>::max();

  struct Setup {
    std::span<const int> frozen{};
    graph::Pool pool;
    std::span<const int64_t> released{};
    bool compiles = false;
    size_t most_packed_bytes = kAnyBytes;  ///< of a layer that a run packs, as far as its algorithms allow
    /// In a kind of tile, whether each of its inputs and outputs is the same for all. Weights that are made of such
    /// inputs alone are packed by the first tile.
    std::vector<bool> steady{};
  };
  struct Layer {
    ConvTensors tensors;  // at addresses that stand for their alignments
    Plan plan;
    std::optional<std::string> kept_as;                     // the variant of its kept weights
    std::optional<TailSlots> tail{};                        // if its kernel has taken the step's
    std::optional<std::pair<SizedLayer, Plan>> new_code{};  // the plan without its tail, unless a known one has served
  };
  struct Prepared {
    std::optional<Layer> layer;
    std::shared_ptr<const graph::PassKernel> pass;
    std::vector<Runner> kinds;        // of a sweep's tiles
    std::optional<size_t> packed_at;  // in a tile, where its steady weights lie in the sweep's scratch
    int lanes = 1;                    // the most tiles that run at once, each in its share of the scratch
    size_t scratch_bytes = 0;
    std::vector<int> buffers;
    size_t inputs = 0;  // how many must be there
  };

  Runner(graph::Schedule schedule, Device device, const Context& context, Setup setup);

  [[nodiscard]] Layer plan_layer(const graph::ConvStep& step, const Context& context, const Setup& setup,
                                 bool steady = false, bool takes_known = false) const;
  [[nodiscard]] Prepared prepare(const graph::Step& step, const Context& context, const Setup& setup) const;
  void take_tails(const Context& context, const Setup& setup);
  void take_fp8_inputs(const Context& context, const Setup& setup);
  void compile() const;
  static void compile(const Prepared& step);
  static ConvTensors tensors_of(const graph::ConvStep& step, const Layer& layer, std::span<void* const> buffers);
  static TailSlots tail_of(const graph::ConvStep& step, const Layer& layer, std::span<void* const> buffers);
  static void convolve(const graph::ConvStep& step, const Layer& layer, std::span<void* const> buffers, Buffer scratch,
                       RunHost& host, const Context& context);

  // These are in sweeps.cpp.
  void plan_sweep(const graph::Sweep& sweep, const Context& context, size_t most_packed_bytes, Prepared& made) const;
  static void run_sweep(const graph::Sweep& sweep, const Prepared& step, std::span<void* const> wholes, char* scratch,
                        const Context& context);
  void run_tile(const graph::TileKind& kind, size_t tile, bool packs, std::span<void* const> wholes, char* scratch,
                const Context& context) const;

  graph::Schedule schedule_;
  Device device_;
  std::vector<Prepared> steps_;
  graph::MemoryPlan memory_;
  size_t steady_bytes_ = 0;  // of packed weights
};

}  // namespace tilefold

// Checks and times the algorithms of any pass on random data of its own. Benchmarks and tuning both measure with this.
//
// Each input repeats one random block of prime length. So a tensor of any size is filled by a few copies on its device,
// the reference needs only the block, and no wrong stride lands on equal values.
#pragma once

#include <span>
#include <vector>

#include "dispatch/memory.hpp"
#include "reference/check.hpp"

namespace tilefold {

/// One tensor of a pass. No stride is negative.
struct Slot {
  TensorDesc desc;
  bool written = false;
  bool parameter = false;        ///< if so there is one copy, which may stay in a cache from run to run
  double scale = 1, centre = 0;  ///< of an input's values
};

constexpr size_t kSlots = 8;
using Addresses = std::array<void*, kSlots>;  ///< null where the pass has no such tensor

struct Expectation {
  size_t slot;
  Precision precision;
  std::vector<reference::Sample> samples;
};

/// The tensors of a pass, and what it must write. scenes.hpp has those of each pass.
struct Scene {
  Device device;
  std::array<std::optional<Slot>, kSlots> slots{};
  /// From the block that each input repeats, on the host. The main result comes first.
  std::function<std::vector<Expectation>(const Addresses& blocks)> expect{};
};

/// An algorithm that is ready to run on a scene's tensors.
struct Entrant {
  using Step = std::function<void(const Addresses& at, Buffer packed, Buffer workspace, const Context& context)>;

  AlgorithmInfo info;
  std::function<void()> compile;
  Step run;
  Step pack{};          ///< if it packs ahead of its runs
  Step pack_and_run{};  ///< then, for weights that serve one run
};

/// Runs the tasks on all of the host's cores, and drops what they throw.
void try_side_by_side(size_t count, const std::function<void(size_t)>& task);

/// Compiles on all of the host's cores. What fails here fails again, and is reported, when it is used.
void compile_together(std::span<const Entrant> entrants);

struct Measurement {
  reference::Deviation deviation;  ///< of the main result
  double seconds = 0;              ///< the median run
  double pack_seconds = 0;
};

class Testbed {
 public:
  /// How long each entrant is timed for, unless one run takes longer. A GPU's timings are the steadier.
  static double default_seconds(Device device) { return device.kind == DeviceKind::cuda ? 0.02 : 0.1; }
  static constexpr double kMostSeconds = 3600;

  /// Uses the context's executor, but streams of its own.
  explicit Testbed(Scene scene, const Context& context = {});

  /// Runs the entrant into poisoned outputs, holds samples of those against the reference, and then times it, unless
  /// the budget is 0. On CUDA the runs are replayed from a graph, and take turns over sets of tensors that together
  /// exceed the L2 cache. Throws if a result is wrong.
  [[nodiscard]] Measurement measure(const Entrant& entrant, double budget_seconds) const;

 private:
  [[nodiscard]] Addresses addresses_of_set(int64_t set) const;

  Scene scene_;
  Context context_;
  int64_t sets_ = 1;
  size_t held_bytes_ = 0;
  std::array<Memory, kSlots> memory_;
  std::vector<Expectation> expected_;
};

}  // namespace tilefold

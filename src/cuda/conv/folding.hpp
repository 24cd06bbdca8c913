// A layer as a matrix product: rows are positions, columns are output channels in each phase, and the reduction runs
// over input offsets and channels. columns.cuh and gather.cuh are the device's side of this.
#pragma once

#include <bitset>
#include <memory>
#include <optional>
#include <vector>

#include "core/integer.hpp"
#include "cuda/device/arguments.hpp"
#include "cuda/runtime/program.hpp"
#include "plan/phases.hpp"

namespace tilefold::cuda {

/// What decides the rows and the reduction.
struct Lowering {
  struct Choice {
    PhaseForm form = PhaseForm::aligned;
    int64_t merged = 1;   ///< small groups side by side in one block-diagonal filter
    int folded_axes = 0;  ///< for thin inputs: how many of x, y, z have their taps within a row
    /// For thin outputs: this many neighbouring positions share a row and stand side by side in its columns. They share
    /// most of their taps, and a product of 32 columns costs little more than one of 8.
    Index3 widened{1, 1, 1};
    bool operator==(const Choice&) const = default;
  };

  Choice choice;
  int64_t groups = 1, in_channels = 0, out_channels = 0;  ///< after merging
  int64_t depth = 0, columns = 0;
  Index3 in_step{}, out_step{}, positions{}, shift{}, fold{}, fold_step{};
  std::array<std::vector<int64_t>, kAxes> offsets;  ///< of the input, in any phase
  std::vector<std::bitset<kMaxSlots>>
      taps_of_phase;    ///< over all triples of offsets; empty if each phase takes them all
  bool ragged = false;  ///< some phase lacks some of the offsets, those within a folded row included
};

/// The lowerings worth weighing. The problem must be within `beyond_tuned_kernels`.
std::vector<std::shared_ptr<const Lowering>> lowerings_of(const Problem& problem);

/// A lowering with its columns cut into tiles.
struct Folding {
  struct Choice {
    int panel = 8, panels = 1;
    int fragment = 8;          ///< the columns of a panel that one warp holds
    bool phase_inner = false;  ///< the x phase runs faster than the channel
    bool paired = false;       ///< rows 2i and 2i + 1 are neighbours in y, and are stored together
    bool operator==(const Choice&) const = default;
  };

  std::shared_ptr<const Lowering> lowering;
  Choice choice;
  int run = 1, residual_run = 0;
  bool across = false;           ///< the two panels are the two x phases
  bool holes = false;            ///< some column has no weight for an input that its panel reads
  int64_t tiles = 0, slots = 0;  ///< in one group
  size_t most_slots = 0;         ///< in one tile
  std::vector<std::vector<Slot>> classes;
  std::vector<u8> class_of_tile;  ///< empty if there is one class

  [[nodiscard]] int64_t tiles_across() const { return lowering->groups * tiles; }
};

/// Nothing if the tables do not hold it, or if zeros would make up most of a large packed filter.
std::optional<Folding> fold(const Problem& problem, const std::shared_ptr<const Lowering>& lowering,
                            const Folding::Choice& choice);

/// Whether pairs of positions along x are aligned pairs of 16-bit elements in y.
bool can_pair(const Problem& problem, const Lowering& lowering);

/// The values of `phase_inner` worth weighing.
std::vector<bool> phase_orders(const Problem& problem);

/// The 32-byte sectors that the stores of 16 rows and one tile's columns touch, if `adjacent` rows are neighbours in x.
struct Sectors {
  double touched;
  double partial;  ///< written in part, which costs the L2 far more
};
Sectors store_sectors(const Problem& problem, const Folding& folding, int64_t adjacent);

/// How the reduction is cut into chunks, and how a thread reads a row of one.
struct Reduction {
  Reduction() = default;
  Reduction(const Problem& problem, const Lowering& lowering, Type operand, int row_bytes);

  Type operand = kFloat32;
  int row_bytes = 0;
  int64_t chunk = 0, chunks = 0;  ///< elements in a chunk, and chunks in a tap
  int x_bytes = 0, x_run = 1;
  bool along_rows = false;
  bool plain = false;  ///< rows are aligned runs of 16 bytes that need no conversion, so hardware can copy them
  /// Where a folded row can be read as in strips.cuh: the elements of a load, the channels of a strip, and all loads.
  struct {
    int run = 0, channels = 1;
    int64_t loads = 0;
  } strips;
};

/// The type that tensor cores take x in. The precision must not be fp32.
Type tensor_core_type(const Problem& problem);
/// Null if the chip's tensor cores can multiply the layer within its bound, else the reason.
const char* beyond_tensor_cores(const Problem& problem, const Target& target);
constexpr const char* kStrictFloat =
    "tensor cores do not multiply in strict fp32; tf32 or mixed precision would allow them";

/// The values of `row_bytes` that waste little of the reduction.
std::vector<int> row_widths(const Lowering& lowering, Type operand);

}  // namespace tilefold::cuda

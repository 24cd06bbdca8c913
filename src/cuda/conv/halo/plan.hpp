// The choices of halo.cu for one problem, and the search over them.
#pragma once

#include <functional>
#include <optional>

#include "cuda/conv/halo/slabs.hpp"

namespace tilefold::cuda {

enum class InputPath {
  copied,      ///< boxes of x are copied as they lie: by TMA, or else by the producer warps
  gather,      ///< producer warps read x in place, in any layout, and convert it
  turned,      ///< so are those of a channels-first x, and producer warps transpose them
  relayout,    ///< a first kernel copies x into the workspace, whose boxes can be copied
  fp8,         ///< the same in e4m3 with a scale for each pixel, unless x has come so
  lengthwise,  ///< boxes of a channels-first x are copied, and wgmma transposes them
};

struct HaloPlan {
  // Compiled in.
  bool wgmma = true;  ///< and TMA; else mma.sync and cp.async
  Folding folding;
  Reduction reduction;
  InputPath input = InputPath::copied;
  int plane_bytes = 0;  ///< of a row. Less than all of it if each block of x's channels has a plane of the stage.
  bool stream = false, split = false;
  int consumers = 2, blocks = 1;
  // Arguments.
  Windows windows;
  TileShape shape;  ///< whose count is that of one slab
  InputSlabs slabs;
  int64_t splits = 1;
  int raw_stages = 0, stages = 0, weight_stages = 0;

  [[nodiscard]] int item_blocks() const { return stream ? consumers * blocks : blocks; }
  [[nodiscard]] int sums_per_thread() const { return blocks * folding.choice.panels * folding.choice.panel / 2; }
  /// In fp8, with those that wgmma sums one tap in, and the scales and places of further blocks.
  [[nodiscard]] int sum_registers() const {
    return sums_per_thread() + (wgmma && input == InputPath::fp8 ? folding.choice.panel / 2 + 4 * (blocks - 1) : 0);
  }
  /// Warpgroups.
  [[nodiscard]] int producers() const {
    const bool busy = input == InputPath::gather || input == InputPath::turned;
    return busy && (fits_512_threads() || (wgmma && input == InputPath::gather)) ? 2 : 1;
  }
  /// Such a block starts with 128 registers a thread, and one wgmma must fit in those. Only Hopper can then move some.
  [[nodiscard]] bool fits_512_threads() const {
    return wgmma ? folding.choice.panel <= 128 && sum_registers() <= 128 : sums_per_thread() <= 64;
  }
  [[nodiscard]] int input_warps() const { return producers() * 4 - (stream ? 1 : 0); }
  [[nodiscard]] int64_t items() const { return shape.count * folding.tiles_across() * splits; }
  [[nodiscard]] int64_t grid(const Target& target) const;
  [[nodiscard]] int planes() const { return reduction.row_bytes / plane_bytes; }
  [[nodiscard]] int64_t pixel_bytes() const { return planes() * round_up(shape.stage_rows * plane_bytes, 128); }
  [[nodiscard]] int64_t stage_bytes() const {
    return pixel_bytes() + (input == InputPath::fp8 ? round_up(shape.stage_rows * 4, 128) : 0);
  }
  /// Of 16 bytes, in one channel of one line of a turned input's raw stage.
  [[nodiscard]] int64_t raw_units() const;
  [[nodiscard]] int64_t raw_bytes() const { return shape.rows() / shape.box[3] * reduction.chunk * raw_units() * 16; }
  [[nodiscard]] int64_t turns_in_line() const { return ceil_div(raw_units(), kUnitsInTurn); }
  [[nodiscard]] int64_t block_bytes() const { return int64_t{folding.choice.panel} * reduction.row_bytes; }
  [[nodiscard]] int64_t weight_bytes() const;
  [[nodiscard]] int64_t shared_bytes() const;
  [[nodiscard]] int64_t relaid_pixel_bytes() const {
    return folding.lowering->groups * reduction.chunks * reduction.row_bytes;
  }
  [[nodiscard]] int64_t copy_bytes(const Problem& problem) const;
  [[nodiscard]] int64_t partial_bytes() const;
  /// Whether each sum takes its terms in the same order, and so has the same bits.
  [[nodiscard]] bool adds_as(const HaloPlan& other) const;
};

/// A tensor map has five axes. The blocks of a blocked x take that of z if it is free, and else share that of the
/// images.
inline bool blocks_replace_z(const Problem& problem) { return problem.axes[0] == Axis{}; }

/// Shows each valid plan to `visit`, which returns the cycles above which it wants to see no more. With `like`, only
/// plans with the same compiled-in choices. The problem must be within `beyond_tuned_kernels`, and with `fp8` within
/// `beyond_fp8` too.
void for_each_halo_plan(const Problem& problem, const Target& target, const HaloPlan* like,
                        const std::function<double(const HaloPlan&)>& visit, bool fp8 = false);

/// The plan with the lowest estimate. With `lengths_vary`, among those compiled like the best for its size class or the
/// neighbouring one: that is for a 1D layer, and not for one that only `with_pixels_merged` has made so.
std::optional<HaloPlan> plan_halo(const Problem& problem, const Target& target, bool lengths_vary = false,
                                  bool fp8 = false);

/// The best that has the tiles and the roles of `like`.
std::optional<HaloPlan> plan_like(const HaloPlan& like, const Problem& problem, const Target& target);

/// Up to `count` plans, from `chosen` on, that have low estimates and differ widely.
std::vector<HaloPlan> alternatives_to(const HaloPlan& chosen, const Problem& problem, const Target& target,
                                      size_t count);

}  // namespace tilefold::cuda

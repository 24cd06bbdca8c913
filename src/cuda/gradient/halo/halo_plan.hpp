// The choices of gradient_halo.cu for one problem, their cost, and the search over them.
#pragma once

#include <numeric>

#include "cuda/gradient/halo/halo_shapes.hpp"
#include "cuda/gradient/slabs.hpp"

namespace tilefold::cuda {

struct HaloGradientPlan {
  // Compiled in, with the rows' width.
  bool wgmma = true;  ///< and TMA; else mma.sync and cp.async
  int64_t columns = 0, consumers = 1, blocks = 1;
  // Arguments.
  Oriented oriented;
  std::optional<Slabs> slabs;
  int64_t bundle = 1;  ///< groups that are multiplied as one
  std::shared_ptr<const RowBlocks> rows;
  int64_t classes = 1, most_boxes = 0;
  TileShape shape;
  int64_t stages = 0, splits = 1;
  bool apart = false;  ///< even one split goes through a copy, from which the weights can be written in their order

  [[nodiscard]] const Problem& problem() const { return oriented.problem; }
  [[nodiscard]] int64_t size() const { return static_cast<int64_t>(element_bytes(problem().x.dtype)); }
  /// Whether y is transposed in shared memory.
  [[nodiscard]] bool turns() const { return wgmma && size() == 4; }
  [[nodiscard]] int64_t y_row_bytes() const { return std::gcd<int64_t>(columns * size(), 128); }
  [[nodiscard]] int64_t y_bytes() const { return pixels_of(shape) * columns * size(); }
  [[nodiscard]] int64_t class_blocks() const { return ceil_div(std::ssize(rows->blocks), classes); }
  [[nodiscard]] int64_t row_tiles() const { return ceil_div(bundle * problem().in_channels, rows->channels()); }
  [[nodiscard]] int64_t column_tiles() const { return ceil_div(bundle * problem().out_channels, columns); }
  [[nodiscard]] int64_t bundles() const { return ceil_div(problem().groups, bundle); }
  [[nodiscard]] int64_t parts() const { return classes * row_tiles() * column_tiles() * bundles(); }
  [[nodiscard]] int64_t box_pitch() const { return round_up(shape.rows() * rows->row_bytes, 128); }
  [[nodiscard]] int64_t stage_bytes() const { return most_boxes * box_pitch() + y_bytes(); }
  /// All but the stages. A block that lacks some of its four atoms reads on past its stage.
  [[nodiscard]] int64_t spare_bytes() const {
    return kBarrierBytes + (turns() ? kTurnedStages * y_bytes() : 0) +
           (rows->atoms_in_block() == 4 ? 2 * box_pitch() : 0);
  }
  [[nodiscard]] int64_t round_tiles() const { return 4096 * step_pixels(problem()) / pixels_of(shape); }
  [[nodiscard]] Copies copies() const {
    return {problem(), splits, slabs->count() > 1 || ceil_div(shape.count, splits) > round_tiles(), apart};
  }
};

/// float32 is multiplied as tf32 even in mixed precision, since that needs no conversion.
Type gradient_operand(const Problem& problem);

double cycles(const HaloGradientPlan& plan, const Target& target, const GradientRates& rates);

/// Shows each valid plan to `visit`, which returns the cycles above which it wants to see no more. With `like`, only
/// plans with the same compiled-in choices. The problem must not be strict fp32, and be within
/// `beyond_tuned_gradients`.
void for_each_gradient_plan(const Problem& problem, const Target& target, const HaloGradientPlan* like,
                            const std::function<double(const HaloGradientPlan&)>& visit);

/// The plan with the lowest estimate.
std::optional<HaloGradientPlan> plan_gradient(const Problem& problem, const Target& target);

/// Up to `count` plans, from `chosen` on, that have low estimates and differ widely.
std::vector<HaloGradientPlan> alternatives_to(const HaloGradientPlan& chosen, const Problem& problem,
                                              const Target& target, size_t count);

std::unique_ptr<const WeightKernel> make_halo_gradient(const HaloGradientPlan& plan, const Target& target);

}  // namespace tilefold::cuda

// The staged algorithm's tiles, and the bytes that they move: plain arithmetic on a problem and the buffers' sizes.
//
// A task is a box of positions in one image, group and depth. For each phase and each tile of output channels it sums
// over tiles of input channels. The input buffer holds that box's window of x and one tile of weights, both as float.
// If all input channels fit, the window is loaded once for the task.
#pragma once

#include <string>
#include <variant>

#include "cpu/tile/lowering.hpp"
#include "cpu/tile/packing.hpp"

namespace tilefold::cpu {

/// Bytes over a whole run. Zeros that are written for padding do not count.
struct StagedTraffic {
  double x = 0, weights = 0;  ///< memory to the input buffer
  double bias = 0;            ///< memory to the accumulator
  double sums = 0;            ///< the multiplier to the accumulator
  double residual = 0;        ///< memory to the store
  double y = 0;               ///< the accumulator to memory

  [[nodiscard]] double through_memory() const { return x + weights + bias + residual + y; }
  bool operator==(const StagedTraffic&) const = default;
};

struct StagedTiling {
  /// The C0 of the window of x.
  [[nodiscard]] int64_t input_c0() const { return std::min<int64_t>(ins.size, 16); }
  [[nodiscard]] int64_t input_bytes() const { return (window_floats + weight_floats) * int64_t{sizeof(float)}; }
  [[nodiscard]] int64_t accumulator_bytes() const { return sum_floats * int64_t{sizeof(float)}; }
  [[nodiscard]] std::string describe(const Problem& problem) const;

  Pieces rows, columns, outs, ins;
  int64_t window_floats = 0, weight_floats = 0, sum_floats = 0;
  StagedTraffic traffic;
};

/// The pixels of x that so many positions read on one axis, padding included.
inline int64_t window_extent(const LoweredAxis& axis, int64_t positions) {
  return (positions - 1) * axis.in_step + axis.max_offset - axis.min_offset + 1;
}

/// The positions of a phase that land in y.
inline int64_t phase_positions(const Axis& axis, const LoweredAxis& lowered, int64_t phase) {
  return ceil_div(axis.out - lowered.phases[phase].first_output, lowered.out_step);
}

/// The tiles that move the least within these buffers or, if none fit, the reason. The lowering is aligned and
/// unfolded.
std::variant<StagedTiling, std::string> fit_tiles(const Problem& problem, const Lowering& lowering,
                                                  const StagedBuffers& buffers);

}  // namespace tilefold::cpu

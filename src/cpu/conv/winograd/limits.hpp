// On which tiles a layer's filters can be trusted to Winograd's algorithm.
//
// An output may be off by bound * sum|w| * max|x| over its own window. The transforms mix all inputs of a tile, so its
// rounding error follows the filter's Euclidean norm times the largest input of the whole tile. A tile is therefore
// safe while that input is within some ratio of every window's largest, and the ratio is a property of the weights.
#pragma once

#include <bit>

#include "cpu/tile/packing.hpp"

namespace tilefold::cpu::winograd {

struct Limits {
  float ratio;    ///< of a tile's largest magnitude to that of any of its windows; below 1 if no tile is safe
  float largest;  ///< magnitude at which no transform overflows

  [[nodiscard]] bool allow(Peak tile, Peak window) const {
    const auto peak = std::bit_cast<float>(tile);
    return peak <= largest && peak <= ratio * std::bit_cast<float>(window);
  }
};

/// The limits that suit every filter of the untransformed weights at `taps`, for a scheme of this expected error.
/// Overwrites the places of the bias there.
Limits find_limits(const Problem& problem, const Lowering& lowering, const Microkernels& isa,
                   const PackedLayout& layout, float* taps, double expected_error, Executor& executor);

}  // namespace tilefold::cpu::winograd

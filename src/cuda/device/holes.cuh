// Holes in the packed weights: places where a column has no weight for an input that others of its panel read. Folded
// phases, widened rows and merged groups all leave them. A hole is packed as -0 and a weight of zero as +0, so a kernel
// can tell them apart without knowing the layer. Constants: HOLES, whether a hole can meet a real input.
#pragma once

#include "cuda/device/columns.cuh"
#include "cuda/device/lanes.cuh"

constexpr int LANE_BITS = 8 * bytes_of(OPERAND);
using OperandLanes = WordLanes<LANE_BITS>;

// Element e is a weight if is_weight(e), and else 0.
template <class IsWeight>
DEV Bits<16> mark_holes(Bits<16> unit, IsWeight is_weight) {
  if constexpr (!QUANTIZED) {
#pragma unroll
    for (u32& word : unit.word) word &= OperandLanes::from(word, 1);
#pragma unroll
    for (int e = 0; e < UNIT; ++e) unit.word[e * 4 / UNIT] |= is_weight(e) ? 0 : 1u << ((e + 1) * LANE_BITS - 1) % 32;
  }
  return unit;
}

// Tests on all the floats of a word at once, by their bits.
#pragma once

#include "cuda/device/common.cuh"

template <int BITS>
struct WordLanes {
  static constexpr u32 ALL = ~0u >> (32 - BITS), ONES = ~0u / ALL, SIGNS = ONES << (BITS - 1);

  // All bits of each lane whose sign is set.
  static DEV u32 negative(u32 word) { return ((word & SIGNS) >> (BITS - 1)) * ALL; }
  // The sign of each lane whose magnitude has at least these bits, among other bits.
  static DEV u32 reaching(u32 word, u32 least) { return (word | SIGNS) - least * ONES; }
  // All bits of each such lane.
  static DEV u32 from(u32 word, u32 least) { return negative(reaching(word, least)); }
};

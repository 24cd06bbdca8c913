// The contract between the quantised algorithms and their code that is compiled once per instruction set. The rules of
// ../contract.hpp hold here too.
//
// Products are of words: four bytes or two int16, whose dot product goes into one int32. Sums wrap, so they are exact
// modulo 2^32 in any order. Offsets into a tile count bytes, and a word may start at any operand.
#pragma once

#include "cpu/microkernels/contract.hpp"

namespace tilefold::cpu::int8 {

constexpr int kMostLanes = 16;
/// Winograd's transforms of more points have fractions, or results that leave int16.
constexpr int kMostIntegerPoints = 4;

/// to = from ^ flip, for a matrix of bytes.
struct CopyArgs {
  const uint8_t* from;
  Steps from_steps;
  uint8_t* to;
  Steps to_steps;
  int64_t pixels;
  int64_t channels;
  uint8_t flip;
};

/// For each pixel, one vector of words. A lane's word holds one channel of this pixel and of those after it.
struct RollArgs {
  const uint8_t* from;  ///< a whole vector's bytes are read at each pixel
  int64_t from_step;
  const int32_t* index;  ///< each lane's channel; null for one channel per lane
  int64_t pixels;
  int32_t zero_point;  ///< subtracted on the way to int16
  char* to;
};

/// Rows of sums become 8-bit outputs, or sum * multiplier + bias in float, of which whole vectors are written.
struct ScaleArgs {
  const int32_t* sums;
  int64_t sums_step;
  void* to;  ///< may be `sums`
  int64_t to_step;
  int64_t rows;
  int64_t length;
  /// Along a row the channels repeat after `period`. These two go on repeating for a vector more.
  const float* multipliers;
  const float* bias;  ///< null for 8-bit outputs
  int64_t period;
  Levels levels;
  Rounding rounding;
};

/// The way from bytes to the operands of some ProductKernels, and from their sums to y.
struct IntegerKernels {
  void (*copy)(const CopyArgs&);
  /// to = from - zero_point, in whole vectors.
  void (*widen)(const uint8_t* from, int64_t count, int32_t zero_point, char* to);
  void (*roll)(const RollArgs&);
  void (*scale)(const ScaleArgs&);
};

/// Of four bytes or two int16 to a word. Only those of the architecture are defined.
extern const ProductKernels kAvx512Quads, kAvx512Pairs, kAvxVnniQuads, kAvx2Pairs, kNeonSignedQuads, kNeonUnsignedQuads,
    kNeonPairs, kPortablePairs;

}  // namespace tilefold::cpu::int8

// The contract between the quantised algorithms and their code that is compiled once per instruction set. The rules of
// cpu/microkernels.hpp hold here too.
//
// Products are of words: four bytes or two int16, whose dot product goes into one int32. Sums wrap, so they are exact
// modulo 2^32 in any order. Offsets into a tile count bytes, and a word may start at any operand.
#pragma once

#include "cpu/microkernels/contract.hpp"

namespace tilefold::cpu::int8 {

constexpr int64_t kWordBytes = 4;
constexpr int kMostLanes = 16, kMostVectors = 4;
/// Winograd's transforms of more points have fractions, or results that leave int16.
constexpr int kMostIntegerPoints = 4;

/// The 8-bit output is round(clamp(sum * multiplier, low, high)) + zero_point.
struct Levels {
  float low, high;
  int32_t zero_point;
};

/// sum(i, j) = addend[i * addend_step + j] + the sum over k of dot(a[rows[i] + steps[k]], b[k][j]), in three forms:
///   panel:    a row is one word and a column a vector of them. Sums go to c[i * c_step + j * lanes].
///   lanewise: rows and the only column are both vectors, whose lanes do not mix. Sums go to c[i * c_step].
///   planar:   a row is a vector and a column one word. Sums go to c[j * c_step + i * lanes], and so does a non-zero
///             `addend_step` count.
/// A panel's step may be `DotKernels::long_step` neighbouring words, and b is then [k][word][j].
struct ProductArgs {
  const char* a;
  const int64_t* rows;
  int64_t row_count;
  const int64_t* steps;
  int64_t depth;
  bool long_steps;
  const int32_t* b;
  int64_t columns;        ///< in words
  const int32_t* addend;  ///< may be c; whole vectors of it are read
  int64_t addend_step;
  int32_t* c;
  int64_t c_step;
  Lookahead lookahead;
  /// Unless planar, and if given: vector j of row i goes to `y + y_rows[i] + y_columns[j]` instead, as 8-bit, with
  /// halves rounded to even.
  uint8_t* y;
  const int64_t* y_rows;
  int64_t y_columns[kMostVectors];
  const float* multipliers;
  Levels levels;
};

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

enum class Operands {
  unsigned_by_signed,  ///< bytes of x by bytes of w
  both_signed,
  both_unsigned,
  int16,
};

struct DotKernels {
  Operands operands;
  int long_step;  ///< words; 1 if there is no long form
  int panel_vectors, panel_rows, planar_columns;
  double dot_cycles;  ///< per vector, at best
  void (*multiply_panel)(const ProductArgs&);
  void (*multiply_planar)(const ProductArgs&);
  void (*multiply_lanewise)(const ProductArgs&);
  void (*roll)(const RollArgs&);
  /// Null unless the operands are int16. Inputs and weights are words, outputs are sums, and a transform of
  /// kMostIntegerPoints leaves those doubled.
  Transforms (*winograd)(int outputs, int taps);
};

struct IntegerKernels {
  const char* name;
  int lanes;
  DotKernels for_int8, for_uint8;  ///< by the type of w
  DotKernels wide;                 ///< of int16; lanewise alone
  void (*copy)(const CopyArgs&);
  /// to = from - zero_point, in whole vectors.
  void (*widen)(const uint8_t* from, int64_t count, int32_t zero_point, char* to);
  void (*scale)(const ScaleArgs&);
};

/// Only those of the architecture are defined. `supported_kernels` says which may be called.
extern const IntegerKernels kAvx512Vnni, kAvxVnni, kAvx2, kNeonDot, kNeon, kPortable;

}  // namespace tilefold::cpu::int8

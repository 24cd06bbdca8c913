// The matrix products of every number format, behind one type-erased interface. The rules of contract.hpp hold here
// too.
//
// A product works on words of four bytes: a float, or several narrower operands whose dot product goes into one sum.
// Sums have four bytes too. So a driver lays out tiles and panels in words, and a format is an entry in one table.
#pragma once

#include <cstdint>

namespace tilefold::cpu {

constexpr int64_t kWordBytes = 4;
constexpr int64_t kLineBytes = 64, kLineFloats = kLineBytes / sizeof(float);

/// The epilogues that a microkernel applies itself, on its way straight to y: none, relu and clamp.
struct Bounds {
  float low, high;
};
constexpr Bounds kUnbounded{-__builtin_inff(), __builtin_inff()};

/// Memory that a product brings towards the cache as it goes, for the work that follows it.
struct Lookahead {
  const char* weights;  ///< one contiguous range
  int64_t weight_bytes;
  const char* const* lines;  ///< scattered cache lines
  int64_t line_count;
};

/// The most terms that one running float sum may have. Equal terms all round the same way, which takes a sum of this
/// many to 0.96 of float32's error bound.
constexpr int64_t kLongestSum = 640;

/// The columns of the widest panel of any instruction set.
constexpr int64_t kWidestPanel = 64;
constexpr int kMostVectors = 4;

/// The 8-bit output is round(clamp(sum * multiplier, low, high)) + zero_point.
struct Levels {
  float low, high;
  int32_t zero_point;
};

/// Vector j of row i goes to `y + y_rows[i] + y_columns[j]`, as 8-bit, with halves rounded to even.
struct Requantization {
  uint8_t* y;
  const int64_t* y_rows;
  int64_t y_columns[kMostVectors];
  const float* multipliers;
  Levels levels;
};

/// sum(i, j) = addend[i * addend_step + j] + the sum over k of dot(a[rows[i] + steps[k]], b[k][j]), in three forms:
///   panel:    a row is one word and a column a vector of them. Sums go to c[i * c_step + j * lanes].
///   lanewise: rows and the only column are both vectors, whose lanes do not mix. Sums go to c[i * c_step].
///   planar:   a row is a vector and a column one word. Sums go to c[j * c_step + i * lanes], and so does a non-zero
///             `addend_step` count. Rows follow each other, and have no table.
/// Rows and steps count in the format's `offset_unit`, and all else in words.
struct ProductArgs {
  const void* a;
  const int64_t* rows;
  int64_t row_count;
  const int64_t* steps;
  int64_t depth;
  const void* b;  ///< a panel's columns are rounded up to whole vectors here
  int64_t columns;
  const void* addend;  ///< may be c, or null where there is `winograd`; whole vectors of it are read
  int64_t addend_step;
  void* c;
  int64_t c_step;
  Lookahead lookahead;
  /// For a panel of float sums, and if given: row i goes to `c + c_rows[i]` instead, within `bounds`. Products of
  /// bfloat16 write bfloat16 there.
  const int64_t* c_rows = nullptr;
  Bounds bounds = kUnbounded;
  const Requantization* requantization = nullptr;  ///< where integer sums go instead, unless planar
  /// A panel's step is `ProductKernels::long_step` neighbouring words, and b is [k][word][j].
  bool long_steps = false;
  /// Where there are `tile_rows`: the usual distance from one row to the next. A tile may read that many rows, so far
  /// apart, from any row on.
  int64_t row_step = 0;
  const float* scales = nullptr;  ///< in bfloat16: a factor for each column's sum, before the addend
};

/// Winograd's F(outputs, taps) works on outputs + taps - 1 points.
constexpr int kMostOutputs = 6, kMostTaps = 5, kMostPoints = 8;

/// One of its three small matrices, applied along one axis. `to[p]` gets row p of the matrix times the vector of all
/// `from`, at each offset that the two loops and `floats` make. `to` may be `from`.
struct TransformArgs {
  struct Loop {
    int64_t count, from_step, to_step;
  };
  const float* from[kMostPoints];
  float* to[kMostPoints];
  Loop outer, inner;
  int64_t floats;  ///< contiguous; whole vectors are read, and except by the output transform also written
  /// The input transform reads zeros in place of each `from[p]` whose bit is set.
  unsigned absent = 0;
  /// If given, the output transform adds these `floats` values to each result, and keeps it within `bounds`.
  const float* bias = nullptr;
  Bounds bounds = kUnbounded;
  int shift = 0;  ///< integer transforms have no bounds, but drop this many low bits before the bias
};

using Transform = void (*)(const TransformArgs&);

/// With a single tap, the points are the outputs themselves.
struct Transforms {
  Transform input;    ///< points to points
  Transform weights;  ///< taps to points
  Transform output;   ///< points to outputs
};

/// What a word holds.
enum class Operands {
  float32,
  unsigned_by_signed,  ///< bytes of x by bytes of w
  both_signed,
  both_unsigned,
  int16,
  bfloat16,
};

namespace int8 {
struct IntegerKernels;
}
namespace matrix {
struct PairKernels;
}

/// One number format on one instruction set. A form that it lacks is null.
struct ProductKernels {
  const char* name;
  Operands operands;
  int lanes;           ///< words in a vector
  int offset_unit;     ///< what one word counts in `rows` and `steps`
  int long_step;       ///< words; 1 if there is no long form
  int panel_vectors;   ///< the widest panel
  int panel_rows;      ///< rows that the widest panel holds in registers
  int planar_columns;  ///< the widest planar panel
  double cycles;       ///< per vector at best, on a core whose units are that wide
  void (*multiply_panel)(const ProductArgs&);
  void (*multiply_planar)(const ProductArgs&);
  void (*multiply_lanewise)(const ProductArgs&);
  /// Inputs and weights are words, and outputs are sums. In integers, a transform of four points leaves those doubled.
  Transforms (*winograd)(int outputs, int taps);
  const int8::IntegerKernels* integers;  ///< null for float32; bfloat16 uses only `copy`
  /// The rows that one instruction multiplies. With more than one, every step is long.
  int tile_rows = 1;
  int column_words = 1;  ///< neighbouring words of a column that lie together: b is [k][word / these][j][word % these]
  const matrix::PairKernels* pairs = nullptr;  ///< of bfloat16
};

}  // namespace tilefold::cpu

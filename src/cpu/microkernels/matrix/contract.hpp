// The products that only some processors have: those of matrix units, and those of bfloat16. They are panels alone, and
// the rules of ../contract.hpp hold here too.
//
// Every bfloat16 instruction takes denormal operands as zeros and flushes denormal sums, whatever the thread's mode.
// That is within the error bound if a filter's largest weight times its window's largest input is far above them. So
// a column of very small or large weights is packed times a power of two, which `ProductArgs::scales` undoes, and a row
// whose inputs are all faint is summed again without the instruction.
#pragma once

#include "cpu/microkernels/product_contract.hpp"

namespace tilefold::cpu::matrix {

/// The exponents that a column's largest packed weight may have. Others are scaled to the least.
constexpr int kLeastWeightExponent = -16, kMostWeightExponent = 0;

/// Floats that are bfloat16 exactly become the words of a panel, in the order of `Wording` with a run for each tap.
/// Whole vectors of columns are read and written, with zeros past the last column and after an odd last input.
struct PairArgs {
  const float* from;  ///< [in][tap][column]
  int64_t in_step, tap_step;
  int64_t ins, taps, columns;
  uint32_t* panel;
  int64_t panel_taps, width;
  int64_t first_word, first_tap, first_column;  ///< in the panel
};

struct PairKernels {
  void (*pair)(const PairArgs&);
  /// The bits of each column's largest magnitude, in a panel of `depth` words by `width` columns.
  void (*peaks)(const uint32_t* panel, int64_t depth, int64_t width, uint16_t* peaks);
  /// Multiplies each column by a power of two.
  void (*scale)(uint32_t* panel, int64_t depth, int64_t width, const float* factors);
};

/// Only those of the architecture are defined.
extern const ProductKernels kAmxQuads, kAmxBfloat16, kAvx512Bfloat16, kNeonMatrixQuads, kNeonBfloat16;

}  // namespace tilefold::cpu::matrix

// The products that only some processors have: those of matrix units, and those of bfloat16. They are panels alone, and
// the rules of ../contract.hpp hold here too.
//
// Every bfloat16 instruction takes denormal operands as zeros and flushes denormal sums, whatever the thread's mode.
// That is within the error bound if a filter's largest weight times its window's largest input is far above them. So
// each column's weights are packed times a power of two, which `ProductArgs::scales` undoes, and a row whose inputs are
// all faint is summed again without the instruction.
#pragma once

#include "cpu/microkernels/product_contract.hpp"

namespace tilefold::cpu::matrix {

/// The exponent of a column's largest packed weight: so low that no sum of finite inputs overflows.
constexpr int kWeightExponent = -16;

/// Only those of the architecture are defined.
extern const ProductKernels kAmxQuads, kAmxBfloat16, kAvx512Bfloat16, kNeonMatrixQuads, kNeonBfloat16;

}  // namespace tilefold::cpu::matrix

// Any processor: int16 operands in the compiler's own vectors.
#include "cpu/microkernels/int8/table.hpp"

namespace tilefold::cpu::int8 {
namespace {

struct Portable : kernels::Integers<Portable, 4> {
  static constexpr int kRegisters = 16;
};

struct Pairs : kernels::Dot<Portable> {
  static constexpr Operands kOperands = Operands::int16;
  static constexpr double kCycles = 4;
  static constexpr int kPanelVectors = 1, kPlanarColumns = 1, kSpareRegisters = 10;

  TILEFOLD_INLINE static Sum add(Sum sum, Sum x, Sum w) {
    return sum + high(x) * high(w) + high(x << 16) * high(w << 16);
  }
  TILEFOLD_INLINE static Sum high(Sum words) { return Isa::as<Sum>(Isa::as<Isa::Ints>(words) >> 16); }
};

}  // namespace

constinit const ProductKernels kPortablePairs = kernels::make_products<Pairs>("portable");

}  // namespace tilefold::cpu::int8

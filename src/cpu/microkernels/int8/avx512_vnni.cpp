// AVX-512 with VNNI: 32 registers of 16 words.
#include "cpu/microkernels/int8/zmm.hpp"

namespace tilefold::cpu::int8 {
namespace {

struct Tag {};
using Zmm = kernels::Zmm<Tag>;

// In assembly, because GCC 12 copies each sum to another register and back around the intrinsic.
template <Operands kKind>
struct Vnni : kernels::Dot<Zmm> {
  static constexpr Operands kOperands = kKind;
  static constexpr double kCycles = 0.5;

  TILEFOLD_INLINE static Sum add(Sum sum, Sum x, Sum w) {
    if constexpr (kKind == Operands::int16) {
      __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
    } else {
      __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
    }
    return sum;
  }
};

}  // namespace

constinit const ProductKernels kAvx512Quads = kernels::make_products<Vnni<Operands::unsigned_by_signed>>("avx512-vnni");
constinit const ProductKernels kAvx512Pairs = kernels::make_products<Vnni<Operands::int16>, true>("avx512-vnni");

}  // namespace tilefold::cpu::int8

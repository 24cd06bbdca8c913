// NEON with the dot product: sdot for int8 weights and udot for uint8 ones. x is staged in the type of w.
#include "cpu/microkernels/int8/neon.hpp"

namespace tilefold::cpu::int8 {
namespace {

struct Tag {};

template <bool kSigned>
struct Quads : kernels::Dot<kernels::Neon<Tag>> {
  static constexpr Operands kOperands = kSigned ? Operands::both_signed : Operands::both_unsigned;
  static constexpr double kCycles = 0.5;
  static constexpr bool kByLane = true;

  TILEFOLD_INLINE static Sum add(Sum sum, Sum x, Sum w) {
    if constexpr (kSigned) {
      __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x), "w"(w));
    } else {
      __asm__("udot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x), "w"(w));
    }
    return sum;
  }

  template <int kLane>
  TILEFOLD_INLINE static Sum add_lane(Sum sum, Sum vector, Sum words) {
    if constexpr (kSigned) {
      __asm__("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sum) : "w"(vector), "w"(words), "i"(kLane));
    } else {
      __asm__("udot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sum) : "w"(vector), "w"(words), "i"(kLane));
    }
    return sum;
  }
};

}  // namespace

constinit const ProductKernels kNeonSignedQuads = kernels::make_products<Quads<true>>("neon-dot");
constinit const ProductKernels kNeonUnsignedQuads = kernels::make_products<Quads<false>>("neon-dot");

}  // namespace tilefold::cpu::int8

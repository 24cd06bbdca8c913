// The backward pass's microkernels for NEON.
#include <arm_neon.h>

#include "cpu/microkernels/gradient/table.hpp"

namespace tilefold::cpu::gradient {
namespace {

struct Neon : kernels::Generic<Neon, 4> {
  TILEFOLD_INLINE static Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
};

}  // namespace

constinit const Microkernels kNeon = make_table<Neon>(cpu::kNeon);

}  // namespace tilefold::cpu::gradient

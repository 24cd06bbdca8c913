// NEON on aarch64: 32 registers of 4 floats.
#include <arm_neon.h>

#include "cpu/microkernels/float/table.hpp"

namespace tilefold::cpu {
namespace {

struct Neon : kernels::Generic<Neon, 4> {
  static constexpr int kRegisters = 32, kPanelVectors = 4, kPlanarColumns = 4;
  static constexpr double kFmaCycles = 0.5;

  TILEFOLD_INLINE static Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
  TILEFOLD_INLINE static Vec from_fp16(Halves value) { return vcvt_f32_f16(vreinterpret_f16_u16(value)); }
  TILEFOLD_INLINE static Halves to_fp16(Vec value) { return vreinterpret_u16_f16(vcvt_f16_f32(value)); }

  TILEFOLD_INLINE static Vec permute(Vec value, Ints index) {
    const Ints bytes = (index & 3) * 0x04040404 + 0x03020100;
    return as<Vec>(vqtbl1q_u8(as<uint8x16_t>(value), as<uint8x16_t>(bytes)));
  }
};

}  // namespace

constinit const Microkernels kNeon = kernels::make_table<Neon>("neon");

}  // namespace tilefold::cpu

// 32 registers of 4 words, for NEON with and without the dot product. `Tag` is a type of the including file's own.
#pragma once

#include <arm_neon.h>

#include "cpu/microkernels/int8/table.hpp"

namespace tilefold::cpu::int8::kernels {

template <class Tag>
struct Neon : Integers<Neon<Tag>, 4> {
  using Vec = VectorOf<float, 4>::Type;
  using Bits = VectorOf<uint32_t, 4>::Type;
  static constexpr int kRegisters = 32;

  TILEFOLD_INLINE static bool any(int32x4_t mask) { return vminvq_s32(mask) != 0; }
  TILEFOLD_INLINE static Vec within(Vec value, Vec low, Vec high) { return vminq_f32(vmaxq_f32(value, low), high); }
  TILEFOLD_INLINE static Bits round_half_even(Vec value) { return vreinterpretq_u32_s32(vcvtnq_s32_f32(value)); }
  TILEFOLD_INLINE static Bits round_half_away(Vec value) { return vreinterpretq_u32_s32(vcvtaq_s32_f32(value)); }
  TILEFOLD_INLINE static uint16x8_t load_shorts(const uint8_t* from) { return vmovl_u8(vld1_u8(from)); }
  TILEFOLD_INLINE static Bits load_bytes(const uint8_t* from) {
    return vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(Neon::template fetch<uint32_t>(from))))));
  }
  TILEFOLD_INLINE static void store_bytes(uint8_t* to, Bits value) {
    const uint8x8_t bytes = vqtbl1_u8(vreinterpretq_u8_u32(value), vcreate_u8(0x0c080400));
    Neon::put(to, vget_lane_u32(vreinterpret_u32_u8(bytes), 0));
  }
};

/// Each half of a word has a sum of its own, and the two meet at the end.
template <class Tag>
struct NeonPairs : Dot<Neon<Tag>> {
  struct Sum {
    int32x4_t low, high;
  };
  static constexpr Operands kOperands = Operands::int16;
  static constexpr double kCycles = 1;
  static constexpr int kPanelVectors = 2, kPlanarColumns = 3, kSumRegisters = 2, kSpareRegisters = 4;

  TILEFOLD_INLINE static Sum start(uint32x4_t value) {
    const int32x4_t words = vreinterpretq_s32_u32(value), zero = vdupq_n_s32(0);
    return {vzip1q_s32(words, zero), vzip2q_s32(words, zero)};
  }
  TILEFOLD_INLINE static Sum add(Sum sum, uint32x4_t x, uint32x4_t w) {
    const int16x8_t a = vreinterpretq_s16_u32(x), b = vreinterpretq_s16_u32(w);
    return {vmlal_s16(sum.low, vget_low_s16(a), vget_low_s16(b)), vmlal_high_s16(sum.high, a, b)};
  }
  TILEFOLD_INLINE static uint32x4_t total(Sum sum) { return vreinterpretq_u32_s32(vpaddq_s32(sum.low, sum.high)); }
};

}  // namespace tilefold::cpu::int8::kernels

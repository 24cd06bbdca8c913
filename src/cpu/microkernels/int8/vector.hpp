// What the integer microkernels add to the thin vector type: bytes, and the dot product of words.
#pragma once

#include "cpu/microkernels/int8/contract.hpp"
#include "cpu/microkernels/vector.hpp"

namespace tilefold::cpu::int8::kernels {

using cpu::kernels::VectorOf;

template <class Isa, int kLaneCount>
struct Integers : cpu::kernels::Generic<Isa, kLaneCount> {
  using Base = cpu::kernels::Generic<Isa, kLaneCount>;
  using Vec = typename Base::Vec;
  using Bits = typename Base::Bits;
  using Bytes = typename VectorOf<uint8_t, kLaneCount>::Type;
  using Shorts = typename VectorOf<uint16_t, 2 * kLaneCount>::Type;

  TILEFOLD_INLINE static Bits repeat_word(const void* from) { return Bits{} + Base::template fetch<uint32_t>(from); }
  TILEFOLD_INLINE static Bits load_bytes(const uint8_t* from) {
    return __builtin_convertvector(Base::template fetch<Bytes>(from), Bits);
  }
  TILEFOLD_INLINE static Shorts load_shorts(const uint8_t* from) {
    return __builtin_convertvector(Base::template fetch<typename VectorOf<uint8_t, 2 * kLaneCount>::Type>(from),
                                   Shorts);
  }
  TILEFOLD_INLINE static Bytes low_bytes(Bits value) { return __builtin_convertvector(value, Bytes); }
  TILEFOLD_INLINE static void store_bytes(uint8_t* to, Bits value) { Base::put(to, Isa::low_bytes(value)); }
  TILEFOLD_INLINE static void store_first_bytes(uint8_t* to, Bits value, int64_t count) {
    Base::scatter(to, 1, value, count);
  }

  TILEFOLD_INLINE static void store_first_words(int32_t* to, Bits value, int64_t count) {
    Base::scatter(to, 1, value, count);
  }

  TILEFOLD_INLINE static Vec to_float(Bits sums) {
    return __builtin_convertvector(Base::template as<typename Base::Ints>(sums), Vec);
  }

  /// The low byte of each lane is the value, rounded. Beside 1.5 * 2^23, a float has no bits left for a fraction.
  TILEFOLD_INLINE static Bits round_half_even(Vec value) { return Base::template as<Bits>(value + 0x1.8p23F); }

  /// Adding 0.5 itself would carry the float just below it up to 1.
  TILEFOLD_INLINE static Bits round_half_away(Vec value) {
    const Bits almost_half = (Base::template as<Bits>(value) & 0x80000000U) | 0x3effffffU;
    return Base::template as<Bits>(
        __builtin_convertvector(value + Base::template as<Vec>(almost_half), typename Base::Ints));
  }
};

/// The defaults of a dot product, which adds `kOperands`, `kCycles` and `add(sum, words of x, words of w)`.
template <class Vectors>
struct Dot {
  using Isa = Vectors;
  using Sum = typename Isa::Bits;
  static constexpr int kPanelVectors = Isa::kRegisters / 8, kPlanarColumns = Isa::kRegisters > 16 ? 4 : 3;
  static constexpr int kSumRegisters = 1, kSpareRegisters = 0;
  /// Whether there is `add_lane<lane>(sum, vector, four words)`, which takes one of the four from its register.
  static constexpr bool kByLane = false;

  TILEFOLD_INLINE static Sum start(typename Isa::Bits value) { return value; }
  TILEFOLD_INLINE static typename Isa::Bits total(Sum sum) { return sum; }
};

}  // namespace tilefold::cpu::int8::kernels

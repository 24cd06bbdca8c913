// 32 registers of 16 words, for AVX-512. `Tag` is a type of the including file's own.
#pragma once

#include <immintrin.h>

#include "cpu/microkernels/int8/table.hpp"

namespace tilefold::cpu::int8::kernels {

// The zero-masked forms with every lane on are the plain instructions. GCC 12 warns about its own unmasked ones.
template <class Tag>
struct Zmm : Integers<Zmm<Tag>, 16> {
  using Vec = VectorOf<float, 16>::Type;
  using Ints = VectorOf<int32_t, 16>::Type;
  using Bits = VectorOf<uint32_t, 16>::Type;
  using Halves = VectorOf<uint16_t, 16>::Type;
  using Bytes = VectorOf<uint8_t, 16>::Type;
  static constexpr int kRegisters = 32;
  static constexpr __mmask16 kAll = 0xffff;

  TILEFOLD_INLINE static bool any(Ints mask) { return _mm512_movepi32_mask(__builtin_bit_cast(__m512i, mask)) != 0; }
  TILEFOLD_INLINE static Vec within(Vec value, Vec low, Vec high) {
    return _mm512_maskz_min_ps(kAll, _mm512_maskz_max_ps(kAll, value, low), high);
  }
  TILEFOLD_INLINE static Vec at_least(Vec value, Vec bound) { return _mm512_maskz_max_ps(kAll, bound, value); }
  TILEFOLD_INLINE static Vec at_most(Vec value, Vec bound) { return _mm512_maskz_min_ps(kAll, bound, value); }
  TILEFOLD_INLINE static Halves narrow(Bits value) {
    return __builtin_bit_cast(Halves, _mm512_maskz_cvtepi32_epi16(kAll, __builtin_bit_cast(__m512i, value)));
  }
  TILEFOLD_INLINE static void store_first(uint16_t* to, Halves value, int64_t count) {
    _mm256_mask_storeu_epi16(to, static_cast<__mmask16>((1U << count) - 1), __builtin_bit_cast(__m256i, value));
  }
  using Integers<Zmm, 16>::store_first;
  TILEFOLD_INLINE static Vec permute(Vec value, Ints index) {
    return __builtin_bit_cast(Vec, _mm512_maskz_permutexvar_epi32(kAll, __builtin_bit_cast(__m512i, index),
                                                                  __builtin_bit_cast(__m512i, value)));
  }
  TILEFOLD_INLINE static Bits load_bytes(const uint8_t* from) {
    return __builtin_bit_cast(Bits, _mm512_maskz_cvtepu8_epi32(kAll, Zmm::template fetch<__m128i>(from)));
  }
  TILEFOLD_INLINE static Bytes low_bytes(Bits value) {
    return __builtin_bit_cast(Bytes, _mm512_maskz_cvtepi32_epi8(kAll, __builtin_bit_cast(__m512i, value)));
  }
  TILEFOLD_INLINE static void store_first_words(int32_t* to, Bits value, int64_t count) {
    _mm512_mask_storeu_epi32(to, static_cast<__mmask16>((1U << count) - 1), __builtin_bit_cast(__m512i, value));
  }
  TILEFOLD_INLINE static void store_first_bytes(uint8_t* to, Bits value, int64_t count) {
    _mm_mask_storeu_epi8(to, static_cast<__mmask16>((1U << count) - 1), __builtin_bit_cast(__m128i, low_bytes(value)));
  }
};

}  // namespace tilefold::cpu::int8::kernels

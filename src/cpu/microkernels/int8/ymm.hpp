// 16 registers of 8 words, for AVX2 with and without AVX-VNNI. `Tag` is a type of the including file's own.
#pragma once

#include <immintrin.h>

#include "cpu/microkernels/int8/table.hpp"

namespace tilefold::cpu::int8::kernels {

template <class Tag>
struct Ymm : Integers<Ymm<Tag>, 8> {
  using Vec = VectorOf<float, 8>::Type;
  using Bits = VectorOf<uint32_t, 8>::Type;
  static constexpr int kRegisters = 16;

  TILEFOLD_INLINE static Vec at_least(Vec value, Vec bound) { return _mm256_max_ps(bound, value); }
  TILEFOLD_INLINE static Vec at_most(Vec value, Vec bound) { return _mm256_min_ps(bound, value); }
  TILEFOLD_INLINE static Vec permute(Vec value, VectorOf<int32_t, 8>::Type index) {
    return _mm256_permutevar8x32_ps(value, __builtin_bit_cast(__m256i, index));
  }
  TILEFOLD_INLINE static Bits load_bytes(const uint8_t* from) {
    return __builtin_bit_cast(Bits, _mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
  }
  TILEFOLD_INLINE static auto load_shorts(const uint8_t* from) {
    return __builtin_bit_cast(typename Ymm::Shorts,
                              _mm256_cvtepu8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  }
  TILEFOLD_INLINE static void store_bytes(uint8_t* to, Bits value) {
    const __m256i words = _mm256_shuffle_epi8(__builtin_bit_cast(__m256i, value), _mm256_set1_epi32(0x0c080400));
    _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
  }
};

/// vpmaddubsw would saturate, so operands are widened once per tile and meet in vpmaddwd, which cannot.
template <class Tag>
struct YmmPairs : Dot<Ymm<Tag>> {
  using Sum = typename Ymm<Tag>::Bits;
  static constexpr Operands kOperands = Operands::int16;
  static constexpr double kCycles = 0.7;
  static constexpr int kSpareRegisters = 1;

  // As one statement, so that the compiler holds a single product at a time and spills no sum.
  TILEFOLD_INLINE static Sum add(Sum sum, Sum x, Sum w) {
    Sum product;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(x), "x"(w));
    return sum;
  }
};

/// AVX-512 VNNI has the same instruction in another encoding, which tests use on processors without AVX-VNNI.
template <class Tag, bool kVex>
struct YmmQuads : Dot<Ymm<Tag>> {
  using Sum = typename Ymm<Tag>::Bits;
  static constexpr Operands kOperands = Operands::unsigned_by_signed;
  static constexpr double kCycles = 0.5;

  TILEFOLD_INLINE static Sum add(Sum sum, Sum x, Sum w) {
    if constexpr (kVex) {
      __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(w));
    } else {
      __asm__("%{evex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(w));
    }
    return sum;
  }
};

}  // namespace tilefold::cpu::int8::kernels

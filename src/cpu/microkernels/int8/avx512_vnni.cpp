// AVX-512 with VNNI: 32 registers of 16 words.
#include <immintrin.h>

#include "cpu/microkernels/int8/table.hpp"

namespace tilefold::cpu::int8 {
namespace {

// The zero-masked forms with every lane on are the plain instructions. GCC 12 warns about its own unmasked ones.
struct Zmm : kernels::Integers<Zmm, 16> {
  static constexpr int kRegisters = 32;
  static constexpr __mmask16 kAll = 0xffff;

  TILEFOLD_INLINE static Vec within(Vec value, Vec low, Vec high) {
    return _mm512_maskz_min_ps(kAll, _mm512_maskz_max_ps(kAll, value, low), high);
  }
  TILEFOLD_INLINE static Vec permute(Vec value, Ints index) {
    return __builtin_bit_cast(Vec, _mm512_maskz_permutexvar_epi32(kAll, as<__m512i>(index), as<__m512i>(value)));
  }
  TILEFOLD_INLINE static Bits load_bytes(const uint8_t* from) {
    return as<Bits>(_mm512_maskz_cvtepu8_epi32(kAll, fetch<__m128i>(from)));
  }
  TILEFOLD_INLINE static Bytes low_bytes(Bits value) {
    return as<Bytes>(_mm512_maskz_cvtepi32_epi8(kAll, as<__m512i>(value)));
  }
  TILEFOLD_INLINE static void store_first_words(int32_t* to, Bits value, int64_t count) {
    _mm512_mask_storeu_epi32(to, static_cast<__mmask16>((1U << count) - 1), as<__m512i>(value));
  }
  TILEFOLD_INLINE static void store_first_bytes(uint8_t* to, Bits value, int64_t count) {
    _mm_mask_storeu_epi8(to, static_cast<__mmask16>((1U << count) - 1), as<__m128i>(low_bytes(value)));
  }
};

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

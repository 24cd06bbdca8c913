// AVX-512 F, BW, DQ and VL: 32 registers of 16 floats, and masks for the ends of rows.
#include <immintrin.h>

#include "cpu/microkernels/float/table.hpp"

namespace tilefold::cpu {
namespace {

// The zero-masked forms with every lane on are the plain instructions. GCC 12 warns about its own unmasked ones.
struct Avx512 : kernels::Generic<Avx512, 16> {
  static constexpr int kRegisters = 32, kPanelVectors = 4, kPlanarColumns = 4;
  static constexpr double kFmaCycles = 0.5;
  static constexpr bool kHasMasks = true;
  static constexpr __mmask16 kAll = 0xffff;

  TILEFOLD_INLINE static __mmask16 first(int64_t count) { return static_cast<__mmask16>((1U << count) - 1); }

  TILEFOLD_INLINE static Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
  TILEFOLD_INLINE static Vec at_least(Vec value, Vec bound) { return _mm512_maskz_max_ps(kAll, bound, value); }
  TILEFOLD_INLINE static Vec at_most(Vec value, Vec bound) { return _mm512_maskz_min_ps(kAll, bound, value); }
  TILEFOLD_INLINE static Vec permute(Vec value, Ints index) {
    return _mm512_maskz_permutexvar_ps(kAll, as<__m512i>(index), value);
  }

  TILEFOLD_INLINE static Vec load_first(const float* from, int64_t count) {
    return _mm512_maskz_loadu_ps(first(count), from);
  }
  TILEFOLD_INLINE static Halves load_first(const uint16_t* from, int64_t count) {
    return as<Halves>(_mm256_maskz_loadu_epi16(first(count), from));
  }
  TILEFOLD_INLINE static void store_first(float* to, Vec value, int64_t count) {
    _mm512_mask_storeu_ps(to, first(count), value);
  }
  TILEFOLD_INLINE static void store_first(uint16_t* to, Halves value, int64_t count) {
    _mm256_mask_storeu_epi16(to, first(count), as<__m256i>(value));
  }

  TILEFOLD_INLINE static Bits widen(Halves value) {
    return as<Bits>(_mm512_maskz_cvtepu16_epi32(kAll, as<__m256i>(value)));
  }
  TILEFOLD_INLINE static Halves narrow(Bits value) {
    return as<Halves>(_mm512_maskz_cvtepi32_epi16(kAll, as<__m512i>(value)));
  }
  TILEFOLD_INLINE static Vec from_fp16(Halves value) { return _mm512_maskz_cvtph_ps(kAll, as<__m256i>(value)); }
  TILEFOLD_INLINE static Halves to_fp16(Vec value) {
    return as<Halves>(_mm512_maskz_cvtps_ph(kAll, value, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

constinit const Microkernels kAvx512 = kernels::make_table<Avx512>("avx512");

}  // namespace tilefold::cpu

// AVX2 with FMA and F16C: 16 registers of 8 floats.
#include <immintrin.h>

#include "cpu/microkernels/float/table.hpp"

namespace tilefold::cpu {
namespace {

struct Avx2 : kernels::Generic<Avx2, 8> {
  static constexpr int kRegisters = 16, kPanelVectors = 2, kPlanarColumns = 3;
  static constexpr double kFmaCycles = 0.5;

  using Generic::load_first;
  using Generic::store_first;

  TILEFOLD_INLINE static Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
  TILEFOLD_INLINE static Vec at_least(Vec value, Vec bound) { return _mm256_max_ps(bound, value); }
  TILEFOLD_INLINE static Vec at_most(Vec value, Vec bound) { return _mm256_min_ps(bound, value); }
  TILEFOLD_INLINE static Vec permute(Vec value, Ints index) {
    return _mm256_permutevar8x32_ps(value, as<__m256i>(index));
  }

  TILEFOLD_INLINE static Vec load_first(const float* from, int64_t count) {
    return _mm256_maskload_ps(from, as<__m256i>(Ints{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int32_t>(count)));
  }

  // In pieces, because the masked store is microcoded on AMD processors.
  TILEFOLD_INLINE static void store_first(float* to, Vec value, int64_t count) {
    __m128 part = _mm256_castps256_ps128(value);
    if ((count & 4) != 0) {
      _mm_storeu_ps(to, part);
      part = _mm256_extractf128_ps(value, 1);
      to += 4;
    }
    if ((count & 2) != 0) {
      _mm_storeu_si64(to, _mm_castps_si128(part));
      part = _mm_movehl_ps(part, part);
      to += 2;
    }
    if ((count & 1) != 0) _mm_store_ss(to, part);
  }

  TILEFOLD_INLINE static Bits widen(Halves value) { return as<Bits>(_mm256_cvtepu16_epi32(as<__m128i>(value))); }
  TILEFOLD_INLINE static Halves narrow(Bits value) {
    const auto bits = as<__m256i>(value);
    return as<Halves>(_mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
  }
  TILEFOLD_INLINE static Vec from_fp16(Halves value) { return _mm256_cvtph_ps(as<__m128i>(value)); }
  TILEFOLD_INLINE static Halves to_fp16(Vec value) {
    return as<Halves>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

constinit const Microkernels kAvx2 = kernels::make_table<Avx2>("avx2");

}  // namespace tilefold::cpu

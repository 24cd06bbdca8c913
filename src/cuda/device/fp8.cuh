// How 16-bit values become e4m3. Each pixel of x, and each output channel of w, is divided by a power of two that
// brings its largest magnitude into (224, 448]. So nothing saturates, and no pixel depends on another. An infinity or
// a NaN makes the whole scale NaN.
#pragma once

#include "cuda/device/element.cuh"

// These order as the magnitudes do, with NaN on top.
DEV u32 magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffff; }

// NaN if any is.
template <int N>
DEV float largest_magnitude(const float* values) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(values[i])));
  return largest;
}

class Fp8Scale {
 public:
  // 448 is 1.75 * 2^8. The limits keep all three numbers below normal floats.
  DEV explicit Fp8Scale(u32 largest)
      : exponent(min(max((largest + 0x1fffff) >> 23, 17u), 254u)), finite(largest < 0x7f800000) {}

  DEV float factor() const { return __uint_as_float((127 + 127 + 8 - exponent) << 23); }
  // The product of these two undoes both factors. A pixel's takes both 2^8, so that sums stay as large as x is.
  DEV float of_weights() const { return __uint_as_float(finite ? exponent << 23 : 0x7fffffff); }
  DEV float of_pixel() const { return __uint_as_float(finite ? (exponent - 16) << 23 : 0x7fffffff); }

 private:
  u32 exponent;
  bool finite;
};

template <int N>
DEV Bits<N> to_fp8(const float* values, float factor) {
  Bits<N> bits;
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    asm("{.reg .b16 lo, hi; cvt.rn.satfinite.e4m3x2.f32 lo, %2, %1; cvt.rn.satfinite.e4m3x2.f32 hi, %4, %3;"
        "mov.b32 %0, {lo, hi};}"
        : "=r"(bits.word[i / 4])
        : "f"(values[i] * factor), "f"(values[i + 1] * factor), "f"(values[i + 2] * factor),
          "f"(values[i + 3] * factor));
  }
  return bits;
}

// Of a pixel whose channels lie in TEAM neighbouring lanes. A value that stands for no channel must be 0.
template <int TEAM, int N>
DEV Fp8Scale scale_of_pixel(const float (&values)[N]) {
  u32 largest = 0;
#pragma unroll
  for (const float value : values) largest = max(largest, magnitude_bits(value));
#pragma unroll
  for (int other = TEAM / 2; other > 0; other /= 2) largest = max(largest, __shfl_xor_sync(~0u, largest, other));
  return Fp8Scale(largest);
}

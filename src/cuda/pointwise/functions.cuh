// The functions of graph/function.hpp. No product is fused into a sum, so that a value is the same in every kernel that
// computes it. Constants: QUICK, if nothing finer than 16 bits is stored.
#pragma once

#include "cuda/device/element.cuh"

// Over the arrays that the host's formulas name.
#define EACH _Pragma("unroll") for (int e = 0; e < N; ++e)

namespace function {

DEV float copy(float x) { return x; }
DEV float absolute(float x) { return fabsf(x); }
DEV float sqrt(float x) { return sqrtf(x); }
DEV float rsqrt(float x) { return rsqrtf(x); }
DEV float exp(float x) { return expf(x); }
DEV float log1p(float x) { return log1pf(x); }
DEV float erf(float x) { return erff(x); }
DEV float nearest(float x) { return rintf(x); }
DEV float add(float a, float b) { return __fadd_rn(a, b); }
DEV float subtract(float a, float b) { return __fsub_rn(a, b); }
DEV float multiply(float a, float b) { return __fmul_rn(a, b); }
DEV float minimum(float a, float b) { return a < b || a != a ? a : b; }
DEV float maximum(float a, float b) { return a > b || a != a ? a : b; }
DEV float if_positive(float x, float a, float b) { return x > 0 ? a : b; }

DEV float divide(float a, float b) {
  if constexpr (!QUICK) return a / b;
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}

// The error of the hardware's exponential is absolute near 1, so small arguments take a series.
DEV float expm1(float x) {
  if constexpr (!QUICK) return expm1f(x);
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
  return fabsf(x) < 0x1p-4f ? fmaf(x * x, fmaf(x, 1.0f / 6, 0.5f), x) : __fsub_rn(power, 1);
}

// x = n * pi + r, with n a half-integer for the cosine. The library's own sine would put a slow path with a stack into
// every unrolled copy, so far arguments are reduced in double, which is right to 1e-7 up to 2^50.
template <bool COSINE>
DEV float wave(float x) {
  constexpr float ROUNDER = 0x1.8p23f, HALF = COSINE ? 0.5f : 0.0f;
  if constexpr (QUICK) {
    // No branch, and right to 2^-20 + |x| * 2^-46. That is not enough for a small sine, which is its argument.
    // With x's sign, the rounder never leaves a sum so small that it has a fraction.
    const float rounder = copysignf(ROUNDER, x), turns = __fsub_rn(fmaf(x, 0.159154943f, rounder), rounder);
    const float r = fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, x));
    return COSINE ? __cosf(r) : fabsf(r) < 0x1p-6f ? r : __sinf(r);
  }
  if (fabsf(x) > 0x1p17f) {
    const double turns = rint(x * 0.15915494309189535);
    x = fma(turns, -2.4492935982947064e-16, fma(turns, -6.283185307179586, double(x)));
    if (fabsf(x) > 0x1p17f) x -= x;
  }
  const float rounded = __fadd_rn(fmaf(x, 0.318309886f, HALF), ROUNDER), n = __fsub_rn(rounded, ROUNDER) - HALF;
  const float r = fmaf(n, 3.4302490e-15f, fmaf(n, 8.74227766e-8f, fmaf(n, -3.14159274f, x))), square = r * r;
  float series = fmaf(fmaf(1.0f / 6227020800, square, -1.0f / 39916800), square, 1.0f / 362880);
  series = fmaf(fmaf(fmaf(series, square, -1.0f / 5040), square, 1.0f / 120), square, -1.0f / 6);
  return __uint_as_float(__float_as_uint(fmaf(r * square, series, r)) ^ __float_as_uint(rounded) << 31);
}
DEV float sin(float x) { return wave<false>(x); }
DEV float cos(float x) { return wave<true>(x); }

}  // namespace function

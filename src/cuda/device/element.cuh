// Elements: loads and stores of 1 to 16 bytes, conversions, and the activations.
// Constants: TYPE of x, Y_TYPE, ACTIVATION (as ActivationKind), SCALED.
#pragma once

#include "cuda/device/common.cuh"

constexpr int SIZE = bytes_of(TYPE), Y_SIZE = bytes_of(Y_TYPE);
constexpr bool QUANTIZED = format_of(TYPE).integer, INTEGER_OUTPUT = format_of(Y_TYPE).integer;

template <int BYTES>
struct Bits {
  u32 word[(BYTES + 3) / 4];
};

// Every word is `otherwise` unless `ok`. Predicated rather than branched, so that many are in flight at once.
template <int BYTES>
DEV Bits<BYTES> load_if(bool ok, const void* at, u32 otherwise = 0) {
  Bits<BYTES> bits;
  u32* w = bits.word;
#pragma unroll
  for (u32& word : bits.word) word = otherwise;
#define PREDICATED(n, load) "{.reg .pred p; setp.ne.u32 p, %" #n ", 0; @p ld.global." load ";}"
  if constexpr (BYTES == 1) {
    asm volatile(PREDICATED(2, "u8 %0, [%1]") : "+r"(w[0]) : "l"(at), "r"(u32(ok)));
  } else if constexpr (BYTES == 2) {
    asm volatile(PREDICATED(2, "u16 %0, [%1]") : "+r"(w[0]) : "l"(at), "r"(u32(ok)));
  } else if constexpr (BYTES == 4) {
    asm volatile(PREDICATED(2, "u32 %0, [%1]") : "+r"(w[0]) : "l"(at), "r"(u32(ok)));
  } else if constexpr (BYTES == 8) {
    asm volatile(PREDICATED(3, "v2.u32 {%0,%1}, [%2]") : "+r"(w[0]), "+r"(w[1]) : "l"(at), "r"(u32(ok)));
  } else {
    static_assert(BYTES == 16);
    asm volatile(PREDICATED(5, "v4.u32 {%0,%1,%2,%3}, [%4]")
                 : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
                 : "l"(at), "r"(u32(ok)));
  }
#undef PREDICATED
  return bits;
}

template <int BYTES>
DEV void store_if(bool ok, void* at, const Bits<BYTES>& bits) {
  const u32* w = bits.word;
#define PREDICATED(store) "{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global." store ";}" ::"r"(u32(ok)), "l"(at)
  if constexpr (BYTES == 1) {
    asm volatile(PREDICATED("u8 [%1], %2"), "r"(w[0]));
  } else if constexpr (BYTES == 2) {
    asm volatile(PREDICATED("u16 [%1], %2"), "r"(w[0]));
  } else if constexpr (BYTES == 4) {
    asm volatile(PREDICATED("u32 [%1], %2"), "r"(w[0]));
  } else if constexpr (BYTES == 8) {
    asm volatile(PREDICATED("v2.u32 [%1], {%2,%3}"), "r"(w[0]), "r"(w[1]));
  } else {
    static_assert(BYTES == 16);
    asm volatile(PREDICATED("v4.u32 [%1], {%2,%3,%4,%5}"), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  }
#undef PREDICATED
}

DEV void store_shared(u32 at, const Bits<16>& bits) {
  const u32* w = bits.word;
  asm volatile("st.shared.v4.u32 [%0], {%1,%2,%3,%4};" ::"r"(at), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
               : "memory");
}

DEV Bits<16> load_shared(u32 at) {
  Bits<16> bits;
  u32* w = bits.word;
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "r"(at)
               : "memory");
  return bits;
}

template <int BYTES = SIZE>
DEV char* advance(const void* base, i64 elements) {
  return const_cast<char*>(static_cast<const char*>(base)) + elements * BYTES;
}

// Element i of a run of elements of type T.
template <int T, int BYTES>
DEV float widen(const Bits<BYTES>& bits, int i) {
  if constexpr (bytes_of(T) == 4) return __uint_as_float(bits.word[i]);
  const u32 pair = bits.word[i / 2];
  if constexpr (T == kBFloat16) return __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
  float value;
  if (i % 2) {
    asm("{.reg .f16 lo, hi; mov.b32 {lo, hi}, %1; cvt.f32.f16 %0, hi;}" : "=f"(value) : "r"(pair));
  } else {
    asm("{.reg .f16 lo, hi; mov.b32 {lo, hi}, %1; cvt.f32.f16 %0, lo;}" : "=f"(value) : "r"(pair));
  }
  return value;
}

DEV float load_any(int type, const void* base, i64 at) {
  if (type == kFloat32) return static_cast<const float*>(base)[at];
  const Bits<2> bits = {static_cast<const u16*>(base)[at]};
  return type == kFloat16 ? widen<kFloat16>(bits, 0) : widen<kBFloat16>(bits, 0);
}

// RELU needs sm_80. It keeps NaN.
template <int T, bool RELU>
DEV u32 narrow_pair(float lo, float hi) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
#define CONVERT(form) asm("cvt.rn." form ".f32 %0, %1, %2;" : "=r"(pair) : "f"(hi), "f"(lo))
  if constexpr (T == kFloat16 && RELU) CONVERT("relu.f16x2");
  if constexpr (T == kFloat16 && !RELU) CONVERT("f16x2");
  if constexpr (T == kBFloat16 && RELU) CONVERT("relu.bf16x2");
  if constexpr (T == kBFloat16 && !RELU) CONVERT("bf16x2");
#undef CONVERT
#else
  if constexpr (T == kFloat16) {
    asm("{.reg .f16 lo, hi; cvt.rn.f16.f32 lo, %1; cvt.rn.f16.f32 hi, %2; mov.b32 %0, {lo, hi};}"
        : "=r"(pair)
        : "f"(lo), "f"(hi));
  } else {
    const auto round = [](float value) {
      const u32 bits = __float_as_uint(value);
      return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    pair = round(lo) | round(hi) << 16;
  }
#endif
  return pair;
}

// The low byte of each value.
template <int N>
DEV Bits<N> pack_bytes(const u32 (&values)[N]) {
  Bits<N> bits;
  const auto pair = [&](int i) {
    return i + 1 < N ? __byte_perm(values[i], values[least(i + 1, N - 1)], 0x40) : values[least(i, N - 1)];
  };
#pragma unroll
  for (int i = 0; i < N; i += 4) bits.word[i / 4] = i + 2 < N ? __byte_perm(pair(i), pair(i + 2), 0x5410) : pair(i);
  return bits;
}

// Tensor cores cut off the last 13 bits, which would shrink every sum. This adds half of their worth, but toward zero,
// so that the largest floats, which mark missing data, stay finite.
DEV u32 in_tf32(u32 word) {
  return __float_as_uint(__fmaf_rz(__uint_as_float(word & 0xff800000), 0x1p-11f, __uint_as_float(word)));
}

template <int T, bool RELU = false, int N>
DEV Bits<N * bytes_of(T)> narrow(const float (&values)[N]) {
  Bits<N * bytes_of(T)> bits;
#pragma unroll
  for (int i = 0; i < N; i += 4 / bytes_of(T)) {
    if constexpr (T == kFloat32) {
      bits.word[i] = __float_as_uint(values[i]);
    } else if constexpr (T == kTFloat32) {
      bits.word[i] = in_tf32(__float_as_uint(values[i])) & ~0x1fff;
    } else {
      bits.word[i / 2] = narrow_pair<T, RELU>(values[i], values[least(i + 1, N - 1)]);
    }
  }
  return bits;
}

// The nearest value that type T holds.
template <int T>
DEV float rounded(float value) {
  return widen<T>(narrow<T>({value}), 0);
}

enum { kNone, kRelu, kRelu6, kClamp, kLeakyRelu, kSigmoid, kTanh, kSilu, kGelu, kHardswish };

DEV float logistic(float v) { return Y_SIZE == 2 ? __fdividef(1.0f, 1.0f + __expf(-v)) : 1.0f / (1.0f + expf(-v)); }
DEV double logistic(double v) { return 1.0 / (1.0 + exp(-v)); }

// Every comparison is false for NaN, which therefore passes through.
template <int KIND, class Real>
DEV Real activate(Real v, float alpha, float beta = 0) {
  const auto clamp = [](Real a, Real lo, Real hi) { return a < lo ? lo : a > hi ? hi : a; };
  if constexpr (KIND == kRelu) return v < 0 ? Real(0) : v;
  if constexpr (KIND == kClamp) return clamp(v, alpha, beta);
  if constexpr (KIND == kLeakyRelu) return v < 0 ? v * alpha : v;
  if constexpr (KIND == kSigmoid) return logistic(v);
  if constexpr (KIND == kTanh) return tanh(v);
  if constexpr (KIND == kSilu) return v * logistic(v);
  if constexpr (KIND == kGelu) return v * Real(0.5) * erfc(v * Real(-0.70710678118654752440));
  if constexpr (KIND == kHardswish) return v * clamp(v + 3, 0, 6) * Real(1.0 / 6);
  return v;
}

template <int KIND = ACTIVATION>
DEV float scale_and_activate(const Tensors& t, float sum) {
  return activate<KIND>(SCALED ? sum * t.scale : sum, t.alpha, t.beta);
}

// Scales, activates and rounds sums that already hold the bias and the residual.
template <int N>
DEV Bits<N * Y_SIZE> finish(const Tensors& t, const float (&sums)[N]) {
  constexpr bool RELU_IN_CONVERSION = ACTIVATION == kRelu && Y_SIZE == 2 && __CUDA_ARCH__ >= 800;
  float values[N];
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = scale_and_activate<(RELU_IN_CONVERSION ? kNone : ACTIVATION)>(t, sums[i]);
  return narrow<Y_TYPE, RELU_IN_CONVERSION>(values);
}

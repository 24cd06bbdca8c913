// The two ends of a quantised layer: 8-bit elements in, and exact sums out to any output type.
// Constants: W_TYPE, Y_TYPE, HALF_AWAY (else halves round to even), FLOAT_BIAS, INT_BIAS, W_ZERO_POINT (it has one).
// A floating-point layer with W_SCALE shares the multipliers.
#pragma once

#include "cuda/device/element.cuh"

constexpr bool MULTIPLIED = QUANTIZED || W_SCALE;

DEV int integer_of(int type, u32 byte) { return type == kInt8 ? int(static_cast<signed char>(byte)) : int(u8(byte)); }

// A weight less its zero point, which is from -255 to 255.
DEV int centred_weight(const WeightSource& s, u32 byte, i64 channel) {
  const int zero =
      W_ZERO_POINT ? integer_of(W_TYPE, static_cast<const u8*>(s.zero_point)[channel * s.zero_point_stride]) : 0;
  return integer_of(W_TYPE, byte) - zero;
}

// Byte i of a run of x less its zero point. The byte is placed in the low bits of 2^23, which saves a slow conversion.
template <int BYTES>
DEV float centred_input(const Tensors& t, const Bits<BYTES>& bits, int i) {
  const u32 unsigned_bytes = TYPE == kInt8 ? bits.word[i / 4] ^ 0x80808080 : bits.word[i / 4];
  return __uint_as_float(__byte_perm(unsigned_bytes, 0x4b000000, 0x7440 + i % 4)) - t.x_origin;
}

DEV float multiplier_of(const WeightSource& s, i64 channel) {
  return s.scale ? __fdiv_rn(__fmul_rn(s.x_scale, s.scale[channel * s.scale_stride]), s.y_scale) : 1;
}

// The bits of the bias as it is stored, which for a quantised layer is int32 or float32.
DEV u32 bias_bits(const WeightSource& s, i64 channel) {
  return s.bias ? static_cast<const u32*>(s.bias)[channel * s.bias_stride] : 0;
}

// A total is a sum with its int32 bias: itself for an int32 output, and else the bits of the nearest float.
DEV u32 total_of(u32 sum) { return Y_TYPE == kInt32 ? sum : __float_as_uint(float(int(sum))); }

// The host sees to it that the products fit in int32, but cannot read the bias. An int32 output saturates.
DEV u32 total_of(u32 sum, u32 bias) {
  if constexpr (!INT_BIAS) return total_of(sum);
  const i64 total = i64(int(sum)) + int(bias);
  return Y_TYPE == kInt32 ? u32(max(min(total, 0x7fffffffLL), -0x80000000LL)) : __float_as_uint(float(total));
}

// The same for at most 258 products, whose sum a float holds exactly even with the bias's low byte added.
DEV u32 total_of(float sum, u32 bias) {
  if constexpr (Y_TYPE == kInt32) return total_of(u32(int(sum)), bias);
  return __float_as_uint(INT_BIAS ? __fadd_rn(sum + float(bias & 255), float(int(bias & ~255))) : sum);
}

// `addend` is a float bias plus the residual. Gives the element, or if y is floating-point the bits of the float that
// is still to be scaled and activated.
DEV u32 dequantize(const Tensors& t, u32 total, float multiplier, float addend) {
  // The zero point of an int32 output is 0. Adding it keeps ptxas from moving the sums, as SCALED does for floats.
  if constexpr (Y_TYPE == kInt32) return total + t.y_zero_point;
  const float value = __fmul_rn(__uint_as_float(total), multiplier);
  if constexpr (!INTEGER_OUTPUT) return __float_as_uint(value + addend);
  // Adding 1.5 * 2^23 rounds to even and leaves the integer in the low bits; larger values give larger bits.
  const float shifted = fmaxf(HALF_AWAY ? roundf(value) : value, t.low) + 12582912.0f;
  return min(__float_as_int(shifted) + (t.y_zero_point - 0x4b400000), t.high);
}

template <int N>
DEV Bits<N * Y_SIZE> finish_quantized(const Tensors& t, const u32 (&values)[N]) {
  Bits<N * Y_SIZE> bits;
  if constexpr (Y_TYPE == kInt32) {
#pragma unroll
    for (int i = 0; i < N; ++i) bits.word[i] = values[i];
  } else if constexpr (INTEGER_OUTPUT) {
    bits = pack_bytes(values);
  } else {
    float reals[N];
#pragma unroll
    for (int i = 0; i < N; ++i) reals[i] = __uint_as_float(values[i]);
    bits = finish(t, reals);
  }
  return bits;
}

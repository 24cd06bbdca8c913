// Packs weights as `Real` in [input channel of the group][z][y][x][output channel], after a row of biases and, if the
// layer has them, a row of multipliers. A quantised layer's weights have their zero point taken off, and its biases
// keep their bits.
#pragma once

#include "cuda/device/fingerprint.cuh"
#include "cuda/device/quantized.cuh"
#include "cuda/device/real.cuh"

constexpr int LEADING_ROWS = MULTIPLIED ? 2 : 1;

KERNEL __launch_bounds__(kGatedThreads) ENTRY(pack)(const __grid_constant__ WeightSource s, const Geometry g,
                                                    i64 groups, i64 in_channels, i64 out_channels) {
  const i64 channels = groups * out_channels, taps = i64(g.kernel[0]) * g.kernel[1] * g.kernel[2];
  unless_unchanged(s.gate, [&] {
    for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < (in_channels * taps + LEADING_ROWS) * channels;
         i += i64(gridDim.x) * blockDim.x) {
      const i64 channel = i % channels, row = i / channels - LEADING_ROWS, tap = row % taps;
      Real value = 0;
      if (row >= 0) {
        const i64 at = channel / out_channels * s.group_stride + channel % out_channels * s.out_stride +
                       row / taps * s.in_stride + tap / g.kernel[2] / g.kernel[1] * s.stride[0] +
                       tap / g.kernel[2] % g.kernel[1] * s.stride[1] + tap % g.kernel[2] * s.stride[2];
        value = QUANTIZED ? centred_weight(s, static_cast<const u8*>(s.w)[at], channel) : load_real(s.type, s.w, at);
        if constexpr (SIZE == 2) value = rounded<TYPE>(value);
      } else if (MULTIPLIED && row == -1) {
        value = multiplier_of(s, channel);
      } else if (QUANTIZED) {
        value = __uint_as_float(bias_bits(s, channel));
      } else if (s.bias) {
        value = load_real(s.bias_type, s.bias, channel * s.bias_stride);
      }
      reinterpret_cast<Real*>(s.packed)[i] = value;
    }
  });
}

// `dequantize` for a sum that has no bias yet. `bias` and `multiplier` are the channel's entries in the leading rows.
template <class Exact>
DEV u32 dequantize_with_bias(const Tensors& t, Exact sum, float bias, float multiplier, float residual) {
  return dequantize(t, total_of(sum, __float_as_uint(bias)), multiplier, (FLOAT_BIAS ? bias : 0) + residual);
}

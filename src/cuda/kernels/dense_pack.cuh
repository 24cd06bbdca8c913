// Packs weights as `Real` in [input channel of the group][z][y][x][output channel], after one bias per output channel.
#pragma once

#include "element.cuh"

template <bool WIDE>
struct RealOf {
  using type = float;
};
template <>
struct RealOf<true> {
  using type = double;
};
using Real = RealOf<TYPE == kFloat64>::type;

DEV Real load_real(int type, const void* base, i64 at) {
  if (TYPE == kFloat64 && type == kFloat64) return static_cast<const double*>(base)[at];
  return load_any(type, base, at);
}

KERNEL __launch_bounds__(256)
    pack(const WeightSource s, const Geometry g, i64 groups, i64 in_channels, i64 out_channels) {
  const i64 channels = groups * out_channels, taps = i64(g.kernel[0]) * g.kernel[1] * g.kernel[2];
  follow_previous_kernel();
  for (i64 i = i64(blockIdx.x) * 256 + threadIdx.x; i < (in_channels * taps + 1) * channels;
       i += i64(gridDim.x) * 256) {
    const i64 channel = i % channels, row = i / channels - 1, tap = row % taps;
    Real value = 0;
    if (row >= 0) {
      value = load_real(TYPE, s.w,
                        channel / out_channels * s.group_stride + channel % out_channels * s.out_stride +
                            row / taps * s.in_stride + tap / g.kernel[2] / g.kernel[1] * s.stride[0] +
                            tap / g.kernel[2] % g.kernel[1] * s.stride[1] + tap % g.kernel[2] * s.stride[2]);
    } else if (s.bias) {
      value = load_real(s.bias_type, s.bias, channel * s.bias_stride);
    }
    reinterpret_cast<Real*>(s.packed)[i] = value;
  }
}

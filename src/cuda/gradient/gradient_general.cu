// The weight gradient behind all others: any geometry, layout, type and size. A block sums one weight at a time, in
// double.
#include "cuda/device/real.cuh"
#include "cuda/gradient/gradient_sum.cuh"

KERNEL __launch_bounds__(kGradientThreads) ENTRY(run)(const __grid_constant__ GeneralGradientArguments a) {
  extern __shared__ double shares[];
  const i64 weights = a.groups * a.out_channels * a.in_channels * a.kernel[0] * a.kernel[1] * a.kernel[2];
  const i64 pixels = a.batch * a.out[0] * a.out[1] * a.out[2];
  const auto take = [](i64& index, i64 extent) {
    const i64 digit = index % extent;
    index /= extent;
    return digit;
  };
  follow_previous_kernel();
  for (i64 weight = blockIdx.x; weight < weights; weight += gridDim.x) {
    i64 group = weight, tap[3];
    for (int axis = 2; axis >= 0; --axis) tap[axis] = take(group, a.kernel[axis]);
    const i64 in = take(group, a.in_channels), out = take(group, a.out_channels);
    const Strides &xs = a.x_strides, &ys = a.y_strides;
    double sum = 0;
    for (i64 pixel = threadIdx.x; pixel < pixels; pixel += kGradientThreads) {
      i64 n = pixel, o[3], p[3];
      bool inside = true;
      for (int axis = 2; axis >= 0; --axis) {
        o[axis] = take(n, a.out[axis]);
        p[axis] = o[axis] * a.stride[axis] + tap[axis] * a.dilation[axis] - a.pad[axis];
        inside &= p[axis] >= 0 && p[axis] < a.in[axis];
      }
      if (!inside) continue;
      sum += double(load_real(
                 TYPE, a.x, n * xs.n + (group * a.in_channels + in) * xs.c + p[0] * xs.z + p[1] * xs.y + p[2] * xs.x)) *
             load_real(TYPE, a.y,
                       n * ys.n + (group * a.out_channels + out) * ys.c + o[0] * ys.z + o[1] * ys.y + o[2] * ys.x);
    }
    shares[threadIdx.x] = sum;
    for (int half = kGradientThreads / 2; half > 0; half /= 2) {
      __syncthreads();
      if (threadIdx.x < half) shares[threadIdx.x] += shares[threadIdx.x + half];
    }
    if (threadIdx.x == 0) {
      store_real<SUM_TYPE>(
          a.to.data, group * a.to.group + out * a.to.out + in * a.to.in + tap_offset(a.to, tap[0], tap[1], tap[2]),
          shares[0]);
    }
    __syncthreads();
  }
}

// Passes a gradient back through an activation, and sums it by channel, as plan/gradient.hpp's Slope describes.
//
// A thread keeps its channels and goes through pixels, which have AXES axes. An access takes VECTOR adjacent channels
// or, with ALONG, adjacent pixels. FAR pixels are counted in 64 bits.
#include "cuda/device/real.cuh"
#include "cuda/device/totals.cuh"
#include "cuda/gradient/gradient_sum.cuh"

constexpr int SUMS = ALONG ? 1 : VECTOR, BATCH = 4;
// Batches in one running sum, which is then added to the total.
constexpr int ROUND = PLAIN_TERMS / (BATCH * VECTOR / SUMS);
using Index = Either<FAR, i64, u32>::Type;
using Run = Bits<VECTOR * SIZE>;

DEV Real through_slope(const SlopeArguments& a, Real saved, Real gradient) {
  if constexpr (ACTIVATION == kRelu) return saved <= 0 ? 0 : gradient;
  if constexpr (ACTIVATION == kClamp) return saved <= a.alpha || saved >= a.beta ? 0 : gradient;
  if constexpr (ACTIVATION == kLeakyRelu) return saved > 0 ? gradient : gradient * a.alpha;
  if constexpr (ACTIVATION == kSigmoid)
    return gradient * (FROM_OUTPUT ? saved * (1 - saved) : logistic(saved) * logistic(-saved));
  if constexpr (ACTIVATION == kTanh)
    return gradient * (FROM_OUTPUT ? (1 - saved) * (1 + saved) : 4 * logistic(2 * saved) * logistic(-2 * saved));
  if constexpr (ACTIVATION == kSilu) return gradient * logistic(saved) * (1 + saved * logistic(-saved));
  if constexpr (ACTIVATION == kGelu) {
    return gradient * (erfc(saved * Real(-0.70710678118654752440)) / 2 +
                       saved * exp(-saved * saved / 2) * Real(0.39894228040143267794));
  }
  if constexpr (ACTIVATION == kHardswish)
    return saved <= -3 ? 0 : saved >= 3 ? gradient : gradient * (saved * Real(1.0 / 3) + Real(0.5));
  return gradient;
}

DEV char* address(const SlopeArguments& a, const void* base, const SlopeStrides& s, i64 channel, Index pixel) {
  i64 at = channel * s.channel;
#pragma unroll
  for (int axis = 0; axis < AXES - 1; ++axis) {
    const Index rest = FAR ? pixel / a.wide_extents[axis] : divide(pixel, a.extents[axis]);
    at += i64(pixel - rest * Index(a.wide_extents[axis])) * s.pixel[axis];
    pixel = rest;
  }
  return advance(base, at + i64(pixel) * s.pixel[AXES - 1]);
}

DEV Real element(const Run& run, int i) {
  if constexpr (TYPE == kFloat64) return __hiloint2double(run.word[SIZE / 8], run.word[0]);
  return widen<TYPE>(run, i);
}

DEV void add_batch(const SlopeArguments& a, i64 channel, i64 first, i64 step, Real (&sums)[SUMS]) {
  Run gradients[BATCH], saved[BATCH] = {};
#pragma unroll
  for (int b = 0; b < BATCH; ++b) {
    const i64 pixel = first + b * step;
    gradients[b] = load_if<VECTOR * SIZE>(pixel < a.pixels, address(a, a.gradient, a.gradient_strides, channel, pixel));
    if constexpr (ACTIVATION != kNone)
      saved[b] = load_if<VECTOR * SIZE>(pixel < a.pixels, address(a, a.saved, a.saved_strides, channel, pixel));
  }
#pragma unroll
  for (int b = 0; b < BATCH; ++b) {
    const i64 pixel = first + b * step;
    Real results[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      results[i] = through_slope(a, element(saved[b], i), element(gradients[b], i)) * a.scale;
      sums[i % SUMS] += results[i];
    }
    if constexpr (HAS_RESULT) {
      char* to = address(a, a.result, a.result_strides, channel, pixel);
      [&](const auto& values) {
        if constexpr (sizeof(values[0]) == 8) {
          if (pixel < a.pixels) store_real<TYPE>(to, 0, values[0]);
        } else {
          store_if(pixel < a.pixels, to, narrow<TYPE>(values));
        }
      }(results);
    }
  }
}

KERNEL __launch_bounds__(kGradientThreads) ENTRY(run)(const __grid_constant__ SlopeArguments a) {
  extern __shared__ Real shares[];  // [SUMS][thread]
  u32 split = blockIdx.x;
  const int pixel_lanes = kGradientThreads / a.channel_lanes, pixel_lane = threadIdx.x / a.channel_lanes;
  const i64 channel = (i64(peel(split, a.channel_blocks)) * a.channel_lanes + threadIdx.x % a.channel_lanes) * SUMS;
  const bool real = channel < a.channels && pixel_lane < pixel_lanes;
  const i64 step = i64(a.splits) * BATCH * pixel_lanes;
  Real totals[SUMS] = {}, sums[SUMS] = {};
  follow_previous_kernel();
  for (i64 pixel = i64(split) * BATCH * pixel_lanes + pixel_lane; real && pixel < a.pixels;) {
#pragma unroll 1
    for (int i = 0; i < ROUND && pixel < a.pixels; ++i, pixel += step) add_batch(a, channel, pixel, pixel_lanes, sums);
#pragma unroll
    for (int i = 0; i < SUMS; ++i) carry(totals[i], sums[i]);
  }
  if constexpr (!HAS_SUM) return;

  Real* mine = shares + threadIdx.x;
#pragma unroll
  for (int i = 0; i < SUMS; ++i) mine[i * kGradientThreads] = totals[i];
  for (int left = pixel_lanes; left > 1; left = (left + 1) / 2) {
    __syncthreads();
    if (pixel_lane >= left / 2) continue;
#pragma unroll
    for (int i = 0; i < SUMS; ++i)
      mine[i * kGradientThreads] += mine[i * kGradientThreads + (left + 1) / 2 * a.channel_lanes];
  }
  if (!real || pixel_lane > 0) return;
#pragma unroll
  for (int i = 0; i < SUMS; ++i) {
    const i64 at = split * a.to.split + (channel + i) * a.to.out;
    if (a.splits > 1) store_real<kFloat32>(a.to.data, at, mine[i * kGradientThreads]);
    if (a.splits == 1) store_real<SUM_TYPE>(a.to.data, at, mine[i * kGradientThreads]);
  }
}

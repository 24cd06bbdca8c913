// Sums the taps of an upsampling layer's weights, as core/upsampling.hpp describes. A few threads share a row, which is
// one summed tap of one output channel, and stride over its input channels. Only the type is compiled in.
#include "cuda/conv/tap_sums_arguments.hpp"
#include "cuda/device/fingerprint.cuh"
#include "cuda/device/real.cuh"

// The given taps [first, last] of one summed tap.
struct Terms {
  int first, last;
};

// Takes the tap on this axis off the end of `row`.
DEV Terms take_terms(i64& row, const TapSumAxis& axis) {
  const int at = int(row % axis.taps), beyond = at - axis.scale;
  row /= axis.taps;
  if (at < 0) return {0, -1};
  return {most(axis.kernel - 1 - at / axis.spacing, 0), axis.kernel - (beyond < 0 ? 1 : beyond / axis.spacing + 2)};
}

DEV void sum_row(const TapSumArguments& a, i64 row, int first_input) {
  i64 channel = row;
  const Terms x = take_terms(channel, a.axes[2]), y = take_terms(channel, a.axes[1]),
              z = take_terms(channel, a.axes[0]);
  const i64 start = channel / a.out_channels * a.group_stride + channel % a.out_channels * a.out_stride;
  constexpr int BATCH = 4;  // inputs whose loads are in flight together
  for (i64 first = first_input; first < a.in_channels; first += BATCH * a.row_threads) {
    i64 inputs[BATCH];
    Real sums[BATCH] = {};
#pragma unroll
    for (int b = 0; b < BATCH; ++b)
      inputs[b] = first + b * a.row_threads < a.in_channels ? first + b * a.row_threads : first;
    for (int jz = z.first; jz <= z.last; ++jz) {
      for (int jy = y.first; jy <= y.last; ++jy) {
        for (int jx = x.first; jx <= x.last; ++jx) {
          const i64 at = start + jz * a.axes[0].stride + jy * a.axes[1].stride + jx * a.axes[2].stride;
#pragma unroll
          for (int b = 0; b < BATCH; ++b) sums[b] += load_real(TYPE, a.w, at + inputs[b] * a.in_stride);
        }
      }
    }
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      if (b == 0 || inputs[b] != first) store_real<TYPE>(a.summed, row * a.in_channels + inputs[b], sums[b]);
    }
  }
}

KERNEL __launch_bounds__(kGatedThreads) ENTRY(run)(const __grid_constant__ TapSumArguments a) {
  const int block_rows = blockDim.x / a.row_threads;
  unless_unchanged(a.gate, [&] {
    for (i64 row = i64(blockIdx.x) * block_rows + threadIdx.x / a.row_threads; row < a.rows;
         row += i64(gridDim.x) * block_rows)
      sum_row(a, row, threadIdx.x % a.row_threads);
  });
}

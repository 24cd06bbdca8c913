// CARAFE for any size, strides and type. A thread has one element or, for the mask gradient, one pixel of one group.
// Constants: PASS; CHANNELS_FASTEST, the order of the threads.
#include "cuda/carafe/carafe_exact.cuh"

DEV Real weight_gradient(const CarafeArguments& a, int n, int group, int tap, int p, int q) {
  const int i = p / S + tap / K - RADIUS, j = q / S + tap % K - RADIUS;
  if (!within(i, a.height) || !within(j, a.width)) return 0;
  double sum = 0;
  for (int c = group * a.channels; c < (group + 1) * a.channels; ++c) {
    sum += read(a.y.data, offset_in(a.y, n, c, p, q)) * read(a.x.data, offset_in(a.x, n, c, i, j));
  }
  return sum;
}

DEV void write_mask_gradient(const CarafeArguments& a, int n, int group, int p, int q) {
  const PixelWeights weight(a.mask, n, group, p, q);
  double mean = 0;
#pragma unroll 1
  for (int tap = 0; LOGITS && tap < TAPS; ++tap) mean += weight(tap) * weight_gradient(a, n, group, tap, p, q);
#pragma unroll 1
  for (int tap = 0; tap < TAPS; ++tap) {
    const Real gradient = weight_gradient(a, n, group, tap, p, q);
    write(a.dmask.data, tap_offset(a.dmask, n, group, tap, p, q), LOGITS ? weight(tap) * (gradient - mean) : gradient);
  }
}

KERNEL ENTRY(run)(const __grid_constant__ CarafeArguments a) {
  follow_previous_kernel();
  constexpr int SCALE = PASS == kInputGradient ? 1 : S;
  const i64 planes = PASS == kMaskGradient ? a.groups : a.groups * a.channels, columns = a.width * SCALE,
            pixels = columns * a.height * SCALE;
  for (i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x; index < a.batch * planes * pixels;
       index += i64(gridDim.x) * blockDim.x) {
    const i64 pixel = (CHANNELS_FASTEST ? index / planes : index) % pixels;
    const int n = index / (planes * pixels), c = (CHANNELS_FASTEST ? index : index / pixels) % planes;
    const int row = pixel / columns, column = pixel % columns;
    if constexpr (PASS == kForward) {
      write(a.y.data, offset_in(a.y, n, c, row, column), exact_output(a, n, c, row, column));
    } else if constexpr (PASS == kInputGradient) {
      write(a.x.data, offset_in(a.x, n, c, row, column), exact_input_gradient(a, n, c, row, column));
    } else {
      write_mask_gradient(a, n, c, row, column);
    }
  }
}

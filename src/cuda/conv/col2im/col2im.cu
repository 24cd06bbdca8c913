// The gather of GEMM + col2im: each output adds up its taps' products, and leaves through the epilogue.
//
// The products are a float32 tensor whose pixel i * KERNEL + j is input i times tap j, for all output channels. A
// thread takes RUN channels of one pixel, and neighbouring threads follow y's layout, which the products share.
// Constants: KERNEL_*, STRIDE_*, DILATION_*, CHANNELS over all groups, RUN, CHANNELS_FASTEST, RESIDUAL, LONG_SUMS.
#include "cuda/conv/col2im/arguments.hpp"
#include "cuda/device/element.cuh"
#include "cuda/device/fingerprint.cuh"

// Only the bias, as float32. The product's kernel packs the weights.
KERNEL __launch_bounds__(kGatedThreads) ENTRY(pack)(const __grid_constant__ WeightSource s) {
  unless_unchanged(s.gate, [&] {
    for (i64 c = blockIdx.x * blockDim.x + threadIdx.x; c < CHANNELS; c += gridDim.x * blockDim.x)
      reinterpret_cast<float*>(s.packed)[c] = s.bias ? load_any(s.bias_type, s.bias, c * s.bias_stride) : 0;
  });
}

// Calls visit(the products' pixel) for each tap that reaches `output`.
template <int EXTENT, int STRIDE, int DILATION, class Visit>
DEV void for_each_tap(const Col2imArguments& a, int axis, int output, Visit visit) {
  const int landing = output + a.pad[axis];
  for (int tap = DILATION == 1 ? landing % STRIDE : 0; tap < EXTENT; tap += DILATION == 1 ? STRIDE : 1) {
    const int spread = landing - tap * DILATION, input = spread / STRIDE;
    if (spread % STRIDE == 0 && within(input, a.tensors.in[axis])) visit((input - a.first_input[axis]) * EXTENT + tap);
  }
}

KERNEL __launch_bounds__(256) ENTRY(run)(const __grid_constant__ Col2imArguments a) {
  const Tensors& t = a.tensors;
  u32 rest = blockIdx.x * 256 + threadIdx.x;
  follow_previous_kernel();
  if (rest >= a.threads) return;
  int channel = CHANNELS_FASTEST ? peel(rest, a.runs) * RUN : 0;
  Point p = unflatten(peel(rest, a.pixels), a.extents);
  if (!CHANNELS_FASTEST) channel = peel(rest, a.runs) * RUN;
  p = {int(rest), p.z + a.first_output[0], p.y + a.first_output[1], p.x + a.first_output[2]};

  Either<LONG_SUMS, double, float>::Type sums[RUN] = {};
  for_each_tap<KERNEL_Z, STRIDE_Z, DILATION_Z>(a, 0, p.z, [&](int z) {
    for_each_tap<KERNEL_Y, STRIDE_Y, DILATION_Y>(a, 1, p.y, [&](int y) {
      for_each_tap<KERNEL_X, STRIDE_X, DILATION_X>(a, 2, p.x, [&](int x) {
        const i64 at = offset_of({p.n, z, y, x}, t.x_strides) + channel * t.x_strides.c;
        const Bits<RUN* 4> products = load_if<RUN * 4>(true, advance<4>(t.x, at));
#pragma unroll
        for (int e = 0; e < RUN; ++e) sums[e] += widen<kFloat32>(products, e);
      });
    });
  });
  const Bits<RUN* 4> biases = load_if<RUN * 4>(true, advance<4>(t.packed, channel));
  const Bits<RUN* Y_SIZE> residuals = load_if<RUN * Y_SIZE>(
      RESIDUAL, advance<Y_SIZE>(t.residual, offset_of(p, t.residual_strides) + channel * t.residual_strides.c));
  float run[RUN];
#pragma unroll
  for (int e = 0; e < RUN; ++e) run[e] = sums[e] + widen<kFloat32>(biases, e) + widen<Y_TYPE>(residuals, e);
  store_if(true, advance<Y_SIZE>(t.y, offset_of(p, t.y_strides) + channel * t.y_strides.c), finish(t, run));
}

// The weight gradient of depthwise layers and small groups, on the CUDA cores.
//
// A pair is one channel of x with one of y in the same group. A thread keeps TAPS_Y x TAPS_X taps of VECTOR adjacent
// pairs in its registers, and goes through patches of PATCH_Y x PATCH_X pixels of y, for which it loads each pixel of x
// once. PAIR_LANES adjacent lanes take adjacent pairs, and the block's other threads take other patches.
#include "cuda/device/totals.cuh"
#include "cuda/gradient/gradient_sum.cuh"

// The pixels of x along one axis that a patch reads. If no two of its pixels share one, each has TAPS of its own.
template <int PATCH, int TAPS, int STRIDE, int DILATION>
struct Span {
  static constexpr bool DENSE = DILATION == 1 && STRIDE <= TAPS;
  static constexpr int PITCH = DENSE ? STRIDE : TAPS, COUNT = (PATCH - 1) * PITCH + TAPS;
  static DEV constexpr int offset(int i) { return DENSE ? i : i / TAPS * STRIDE + i % TAPS * DILATION; }
};
using SpanY = Span<PATCH_Y, TAPS_Y, STRIDE_Y, DILATION_Y>;
using SpanX = Span<PATCH_X, TAPS_X, STRIDE_X, DILATION_X>;

constexpr int PARTS_X = (KERNEL_X + TAPS_X - 1) / TAPS_X, PARTS_Y = KERNEL_Y / TAPS_Y,
              PARTS = KERNEL_Z * PARTS_Y * PARTS_X;
constexpr int WORKERS = kGradientThreads / PAIR_LANES, WARPS = kGradientThreads / 32, LINE = TAPS_X * VECTOR;
using Sums = float[TAPS_Y][LINE];

// `x` and `y` point at the thread's channels. `tap` is its first.
DEV void add_patch(const GradientTensors& t, const char* x, const char* y, const Point& o, const Point& tap,
                   Sums& sums) {
  const Point p = {o.n, o.z * STRIDE_Z + tap.z * DILATION_Z - t.pad[0], o.y * STRIDE_Y + tap.y * DILATION_Y - t.pad[1],
                   o.x * STRIDE_X + tap.x * DILATION_X - t.pad[2]};
  if (!within(p.z, t.in[0])) return;
  x = advance(x, offset_of(p, t.x_strides)), y = advance(y, offset_of(o, t.y_strides));
  const i64 x_step = X_UNIT ? 1 : t.x_strides.x, y_step = Y_UNIT ? 1 : t.y_strides.x;
  Bits<VECTOR * SIZE> patch[PATCH_Y][PATCH_X];
#pragma unroll
  for (int i = 0; i < PATCH_Y * PATCH_X; ++i) {
    const int r = i / PATCH_X, c = i % PATCH_X;
    patch[r][c] =
        load_if<VECTOR * SIZE>(o.y + r < t.out[1] && o.x + c < t.out[2], advance(y, r * t.y_strides.y + c * y_step));
  }
#pragma unroll
  for (int line = 0; line < SpanY::COUNT; ++line) {
    Bits<VECTOR * SIZE> pixels[SpanX::COUNT];
#pragma unroll
    for (int i = 0; i < SpanX::COUNT; ++i) {
      pixels[i] =
          load_if<VECTOR * SIZE>(within(p.y + SpanY::offset(line), t.in[1]) & within(p.x + SpanX::offset(i), t.in[2]),
                                 advance(x, SpanY::offset(line) * t.x_strides.y + SpanX::offset(i) * x_step));
    }
#pragma unroll
    for (int r = 0; r < PATCH_Y; ++r) {
      const int ty = line - r * SpanY::PITCH;
      if (ty < 0 || ty >= TAPS_Y) continue;
#pragma unroll
      for (int i = 0; i < PATCH_X * LINE; ++i) {
        const int c = i / LINE, tx = i % LINE / VECTOR, v = i % VECTOR;
        sums[ty][i % LINE] += widen<TYPE>(patch[r][c], v) * widen<TYPE>(pixels[c * SpanX::PITCH + tx], v);
      }
    }
  }
}

KERNEL __launch_bounds__(kGradientThreads, RESIDENT) ENTRY(run)(const __grid_constant__ DirectGradientArguments a) {
  extern __shared__ float totals[];  // [warp][LINE][PAIR_LANES]
  const GradientTensors& t = a.tensors;
  const u32 part = blockIdx.x % PARTS;
  u32 split = blockIdx.x / PARTS;
  const u32 first_pair = peel(split, a.pair_blocks) * PAIR_LANES * VECTOR,
            pair = first_pair + threadIdx.x % PAIR_LANES * VECTOR;
  const Point tap = {0, int(part / PARTS_X / PARTS_Y), int(part / PARTS_X % PARTS_Y * TAPS_Y),
                     int(part % PARTS_X * TAPS_X)};
  const char *x = advance(t.x, (pair / (CIN * COUT) * CIN + pair % CIN) * t.x_strides.c),
             *y = advance(t.y, pair / CIN * t.y_strides.c);
  Sums sums = {};
  using Earlier = Totals<TYPE == kFloat32 ? TAPS_Y * LINE : 0>;
  Earlier::Room room;
  Earlier earlier(room);
  u32 patches = 0;
  follow_previous_kernel();
#pragma unroll 1
  for (u32 i = split * WORKERS + threadIdx.x / PAIR_LANES; i < a.patch_count && pair < a.pairs;
       i += a.splits * WORKERS) {
    const Point at = unflatten(i, a.patches);
    add_patch(t, x, y, {at.n, at.z, at.y * PATCH_Y, at.x * PATCH_X}, tap, sums);
    if (++patches % (RUNNING_TERMS / (PATCH_Y * PATCH_X)) == 0) earlier.take_from(sums);
  }
  earlier.add_to(sums);

#pragma unroll
  for (int ty = 0; ty < TAPS_Y; ++ty) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < LINE; ++i) {
      float sum = sums[ty][i];
#pragma unroll
      for (int apart = PAIR_LANES; apart < 32; apart *= 2) sum += __shfl_xor_sync(~0u, sum, apart);
      if (threadIdx.x % 32 < PAIR_LANES) totals[(threadIdx.x / 32 * LINE + i) * PAIR_LANES + threadIdx.x % 32] = sum;
    }
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < LINE * PAIR_LANES; i += kGradientThreads) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) sum += totals[warp * LINE * PAIR_LANES + i];
      const u32 mine = pair + i / PAIR_LANES % VECTOR, tx = tap.x + i / PAIR_LANES / VECTOR;
      const i64 at = split * a.to.split + mine / (CIN * COUT) * a.to.group + mine / CIN % COUT * a.to.out +
                     mine % CIN * a.to.in + tap_offset(a.to, tap.z, tap.y + ty, tx);
      with_mode(a.to, false, [&](auto mode) { put<mode.value>(mine < a.pairs && tx < KERNEL_X, a.to, at, sum); });
    }
  }
}

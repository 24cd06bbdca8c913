// The loader of halo.cu for products in fp8. It copies boxes of x's e4m3 form, and behind a stage's rows it puts the
// scale of each, which is 0 in the padding. Unless x has come in that form, `relayout` makes it in the workspace.
// Constants: PIXEL_TEAM lanes that share a pixel there.
#pragma once

#if WGMMA
#include "cuda/conv/halo/loaders/tma.cuh"
#else
#include "cuda/conv/halo/loaders/copied.cuh"
#endif
#include "cuda/device/fp8.cuh"

#if __CUDA_ARCH__ < 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1204
#error "fp8 on sm_89 needs NVRTC 12.4 or later"
#endif

template <int COPIERS>
DEV void copy_scales(const HaloArguments& a, u32 stage, const Point& start, u32 copier) {
#pragma unroll 1
  for (u32 row = copier; row < a.rows.value; row += COPIERS) {
    const Point in_box = row_in_box(a, row);
    const Point p = {start.n + in_box.n, start.z + in_box.z * IN_STEP_Z, start.y + in_box.y * IN_STEP_Y,
                     start.x + in_box.x * IN_STEP_X};
    const bool inside = in_image(a.tensors, p);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(stage + a.scales_in_stage + row * 4),
                 "l"(a.scales + (inside ? offset_of(p, a.scale_strides) : 0)), "r"(inside ? 4 : 0)
                 : "memory");
  }
}

#if WGMMA
// Two of the warps that TMA leaves idle bring the scales.
struct Fp8Loader : CopyingLoader<0> {
  static constexpr int COPIERS = 64, REGISTERS = CONSUMERS == 2 ? 40 : 32, FILLERS = 1 + COPIERS;

  static DEV void produce(const HaloArguments& a, const TensorMap* map, const Shared& shared, int warp) {
    CopyingLoader<0>::produce(a, map, shared, warp);
    if (warp == 0 || warp > COPIERS / 32) return;
    Ring ring = shared.input;
    for (u32 index = blockIdx.x; index < a.items; index += gridDim.x) {
      for_each_stage(a, locate(a, index), [&](const Window&, const Point& start, int) {
        ring.wait_empty();
        copy_scales<COPIERS>(a, ring.data(), start, (warp - 1) * 32 + threadIdx.x % 32);
        barrier_arrive_after_copies(ring.full());
        __syncwarp();
        ring.next();
      });
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
};
#else
struct Fp8Loader : BoxLoader<0, false> {
  static DEV void produce(const HaloArguments& a, const BoxMap* map, const Shared& shared, int warp) {
    BoxLoader::produce(a, map, shared, warp, [&](u32 stage, const Point& start) {
      copy_scales<FILLERS>(a, stage, start, threadIdx.x - CONSUMERS * 128);
    });
  }
};
#endif

// Writes [pixel][channel] bytes, and from `scales_at` a float for each pixel. A lane takes runs of 8 channels.
KERNEL __launch_bounds__(128) ENTRY(relayout)(const __grid_constant__ RelayoutArguments a) {
  constexpr int RUNS = (CIN / 8 + PIXEL_TEAM - 1) / PIXEL_TEAM;
  const u32 pixel = blockIdx.x * (128 / PIXEL_TEAM) + threadIdx.x / PIXEL_TEAM, member = threadIdx.x % PIXEL_TEAM;
  const char* from = advance(a.tensors.x, offset_of(unflatten(pixel, a.extents), a.tensors.x_strides));
  const auto channel = [&](int run) { return (run * PIXEL_TEAM + member) * 8; };
  const auto is_real = [&](int run) { return pixel < a.pixels && channel(run) < CIN; };
  follow_previous_kernel();

  Bits<16> runs[RUNS];
#pragma unroll
  for (int r = 0; r < RUNS; ++r) runs[r] = load_if<16>(is_real(r), advance(from, channel(r)));
  float values[RUNS * 8];
#pragma unroll
  for (int i = 0; i < RUNS * 8; ++i)
    values[i] = prepare(a.tensors, widen<TYPE>(runs[i / 8], i % 8), channel(i / 8) < CIN);
  const Fp8Scale scale = scale_of_pixel<PIXEL_TEAM>(values);
#pragma unroll
  for (int r = 0; r < RUNS; ++r)
    store_if(is_real(r), advance<1>(a.copy, i64(pixel) * CIN + channel(r)), to_fp8<8>(values + r * 8, scale.factor()));
  store_if(pixel < a.pixels && member == 0, advance<4>(advance<1>(a.copy, a.scales_at), pixel),
           Bits<4>{__float_as_uint(scale.of_pixel())});
}

// The loaders of halo.cu that let TMA write a stage as the product reads it.
#pragma once

#include "cuda/conv/halo/halo_work.cuh"

DEV void load_plane(const HaloArguments& a, const TensorMap* map, u32 to, u32 barrier, Point p, u32 channel) {
  if (a.inner_images.value > 1) return tma_load(to, map, barrier, channel, p.n, p.x, p.y, p.z);
#pragma unroll 1
  for (int row = 0; row < a.copies * a.copy_rows; row += a.copy_rows)
    tma_load(to + row * PLANE_BYTES, map, barrier, channel, p.x + row * IN_STEP_X, p.y, p.z, p.n);
}

// One thread. Each stage lands on its barrier among `barriers`.
template <int BLOCK>
DEV void load_by_tma(const HaloArguments& a, const TensorMap* map, Ring ring, u32 barriers) {
  for (u32 index = blockIdx.x; index < a.items; index += gridDim.x) {
    const Item item = locate(a, index);
    for_each_stage(a, item, [&](const Window&, const Point& p, int chunk) {
      ring.wait_empty();
      barrier_expect(barriers + ring.stage * 16, a.copies * a.copy_rows * ROW_BYTES);
#pragma unroll 1
      for (int plane = 0; plane < PLANES; ++plane) {
        const PlaneStart<BLOCK> start(a, item, p, chunk, plane);
        load_plane(a, map, ring.data() + plane * plane_pitch(a), barriers + ring.stage * 16, start.p, start.channel);
      }
      ring.next();
    });
  }
}

template <int BLOCK>
struct CopyingLoader {
  static constexpr int REGISTERS = 32, FILLERS = 1;
  static constexpr bool RAW_STAGES = false, READS_MAP = true;

  static DEV void init(const Shared&) {}
  static DEV void produce(const HaloArguments& a, const TensorMap* map, const Shared& shared, int warp) {
    if (warp == 0 && elect()) load_by_tma<BLOCK>(a, map, shared.input, shared.input.barriers);
  }
};

// TMA neither transforms nor pads with a zero point. So each stage lands on a barrier of the raw ring, and WARPS warps
// do the rest in place.
template <int BLOCK>
struct PatchingLoader {
  static constexpr int WARPS = X_ZERO_POINT || STREAM ? 2 : 3;
  static constexpr int REGISTERS = CONSUMERS == 2 ? 40 : 32, FILLERS = WARPS * 32;
  static constexpr bool RAW_STAGES = false, READS_MAP = true;

  static DEV void init(const Shared& shared) { barrier_init(shared.raw.full() + threadIdx.x * 16, 1); }

  static DEV void produce(const HaloArguments& a, const TensorMap* map, const Shared& shared, int warp) {
    if (warp == 0) {
      if (elect()) load_by_tma<BLOCK>(a, map, shared.input, shared.raw.barriers);
    } else if (warp <= WARPS) {
      patch(a, shared.input, shared.raw.barriers, warp - 1);
    }
  }

 private:
  static DEV void transform_stage(const WordTransform& transform, u32 stage, u32 end, int warp) {
    constexpr int BATCH = CONSUMERS == 2 ? 4 : 2, STEP = WARPS * 512;
#pragma unroll 1
    for (u32 at = stage + warp * 512 + threadIdx.x % 32 * 16; at < end; at += BATCH * STEP) {
      Bits<16> units[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) units[i] = load_shared(at + i * STEP < end ? at + i * STEP : at);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
#pragma unroll
        for (u32& word : units[i].word) word = transform(word);
        if (at + i * STEP < end) store_shared(at + i * STEP, units[i]);
      }
    }
  }

  static DEV void patch(const HaloArguments& a, Ring ring, u32 landings, int warp) {
    const WordTransform transform(a.tensors);
    for (u32 index = blockIdx.x; index < a.items; index += gridDim.x) {
      for_each_stage(a, locate(a, index), [&](const Window&, const Point& start, int) {
        barrier_wait(landings + ring.stage * 16, ring.parity);
        if constexpr (TRANSFORMS) transform_stage(transform, ring.data(), ring.data() + a.stage_bytes, warp);
        const bool masked = (MASKS || X_ZERO_POINT) && mask_stage<WARPS>(a, ring.data(), start, warp);
        if (TRANSFORMS || masked) fence_async();
        barrier_arrive_each(ring.full());
        __syncwarp();
        ring.next();
      });
    }
  }
};

// A tensor that is not RAW has been through the prologue.
template <int BLOCK, bool RAW>
using BoxLoader =
    typename Either<(RAW && TRANSFORMS) || X_ZERO_POINT, PatchingLoader<BLOCK>, CopyingLoader<BLOCK>>::Type;

// The two sides of gradient_halo.cu on Hopper in 16 bits, where wgmma reads both operands as TMA has left them.
#pragma once

#include "cuda/gradient/halo/gradient_tma.cuh"

DEV void produce(const HaloGradientArguments& a, const Maps& maps, const Rings& rings, int warp) {
  if (warp == 0 && elect()) load_tiles(a, maps, rings.tiles);
}

// Takes two steps of 16 pixels at a time. A stage is released when the next one's first products are under way.
DEV void multiply(const HaloGradientArguments& a, Rings& rings, int first_block, int tiles,
                  float (&sums)[BLOCKS][SUMS]) {
  Ring& ring = rings.tiles;
  static_for<BLOCKS>([&](auto b) { pin(sums[b.value]); });
  u32 read = 0, blocks[BLOCKS];
#pragma unroll
  for (int b = 0; b < BLOCKS; ++b) blocks[b] = a.blocks[first_block + b];
#pragma unroll 1
  for (; tiles > 0; --tiles) {
    const Descriptor x = describe(ring.data(), X_ROW, 0, 0);
    Descriptor y = describe(ring.data() + a.y_start, Y_ROW, 8 * Y_ROW, a.y_bytes);
    ring.wait_full();
#pragma unroll 1
    for (int s = 0; s < a.step_count; s += 2) {
      const u32 steps[2] = {a.steps[s], a.steps[s + 1]};
      wgmma_fence();
#pragma unroll
      for (const u32 step : steps) {
#pragma unroll
        for (int b = 0; b < BLOCKS; ++b) wgmma(sums[b], {x.lo + (step & 0xffff) + blocks[b], x.hi + (step >> 16)}, y);
        y = y + Y_ROW;
      }
      wgmma_commit();
      if (read != 0) {
        wgmma_wait<1>();
        barrier_arrive(read);
        read = 0;
      }
    }
    read = ring.empty();
    ring.next();
  }
  wgmma_wait<0>();
  if (read != 0) barrier_arrive(read);
  static_for<BLOCKS>([&](auto b) { pin(sums[b.value]); });
}

// The two sides of gradient_halo.cu on Hopper in tf32, which wgmma does not transpose.
//
// x reaches it through registers. y must lie in shared memory with its pixels together, so the warps that TMA leaves
// idle turn each tile into a second ring, as [4 pixels][column][16 bytes]. An octet's even pixels come first, as in
// `load_floats`.
#pragma once

#include "cuda/gradient/halo/gradient_tma.cuh"

// A thread turns 4 pixels by 4 channels. The order of `channel_of_column` lets neighbours store side by side.
DEV void turn_tiles(const HaloGradientArguments& a, Rings rings, u32 turner) {
  constexpr u32 QUADS = Y_CHUNK / 4;
  for (u32 tile = part_of(a).split; tile < a.tile_count; tile += a.splits) {
    rings.tiles.wait_full();
    rings.turned.wait_empty();
#pragma unroll 1
    for (u32 task = turner; task < a.step_count * 2 * (COLUMNS / 4); task += TURNERS) {
      const u32 unit = task / (COLUMNS / 4), chunk = task % (COLUMNS / 4) / QUADS, quad = task % QUADS;
      const u32 from =
          rings.tiles.data() + a.y_start + chunk * a.y_bytes + (unit / 2 * 8 + unit % 2) * Y_ROW + quad * 16;
      Bits<16> pixels[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pixels[i] = load_shared(swizzled<Y_ROW>(from + 2 * i * Y_ROW));
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        store_shared(rings.turned.data() + (unit * COLUMNS + chunk * Y_CHUNK + c * QUADS + quad) * 16,
                     {in_tf32(pixels[0].word[c]), in_tf32(pixels[1].word[c]), in_tf32(pixels[2].word[c]),
                      in_tf32(pixels[3].word[c])});
      }
    }
    fence_async();
    barrier_arrive_each(rings.turned.full());
    __syncwarp();
    rings.tiles.next(), rings.turned.next();
  }
}

DEV void produce(const HaloGradientArguments& a, const Maps& maps, const Rings& rings, int warp) {
  if (warp > 0) return turn_tiles(a, rings, threadIdx.x % 128 - 32);
  if (elect()) load_tiles(a, maps, rings.tiles);
}

// If there are registers for two sets of rows, one is loaded while the other is multiplied. Else the warpgroups fill
// each other's gaps. A turned stage is released when the next one's first products are under way.
DEV void multiply(const HaloGradientArguments& a, Rings& rings, int first_block, int tiles,
                  float (&sums)[BLOCKS][SUMS]) {
  // With two sets, an older ptxas would run the products one at a time.
  constexpr bool OVERLAPS = __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204;
  constexpr int SETS = OVERLAPS && BLOCKS * (SUMS + 8) + 32 <= CONSUMER_REGISTERS ? 2 : 1;
  static_for<BLOCKS>([&](auto b) { pin(sums[b.value]); });
  const WarpRows rows(a, first_block);
  u32 read = 0, fragments[SETS][BLOCKS][4];
#pragma unroll 1
  for (; tiles > 0; --tiles) {
    const u32 x = rings.tiles.data() + place_of_float<X_ROW>();
    Descriptor y = describe(rings.turned.data(), 16, 128, COLUMNS * 16);
    rings.tiles.wait_full();
    rings.turned.wait_full();
#pragma unroll 1
    for (int s = 0; s < a.step_count; s += SETS) {
#pragma unroll
      for (int set = 0; set < SETS; ++set, y = y + 2 * COLUMNS) {
#pragma unroll
        for (int b = 0; b < BLOCKS; ++b)
          load_floats<X_ROW, true>(fragments[set][b], x + (a.steps[s + set] & 0xffff) * 16 + rows.offsets[b]);
#pragma unroll
        for (auto& fragment : fragments[set]) pin(fragment);
        wgmma_fence();
#pragma unroll
        for (int b = 0; b < BLOCKS; ++b) wgmma(sums[b], fragments[set][b], y);
        wgmma_commit();
        wgmma_wait<SETS - 1>();
        if (set == 0 && read != 0) barrier_arrive(read), read = 0;
      }
    }
    barrier_arrive(rings.tiles.empty());
    read = rings.turned.empty();
    rings.tiles.next(), rings.turned.next();
  }
  wgmma_wait<0>();
  if (read != 0) barrier_arrive(read);
  static_for<BLOCKS>([&](auto b) { pin(sums[b.value]); });
}

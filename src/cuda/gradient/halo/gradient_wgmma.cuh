// The two sides of gradient_halo.cu on Hopper: one thread loads by TMA, and wgmma multiplies.
#pragma once

#include "cuda/device/hopper.cuh"
#include "cuda/gradient/halo/gradient_work.cuh"

constexpr int FILLERS = 1;

// The low halves follow.
struct Maps {
  TensorMap x[2], y[2];
};

DEV void produce(const HaloGradientArguments& a, const Maps& maps, Ring ring, int warp) {
  if (warp != 0 || !elect()) return;
  const Part part = part_of(a);
  const Boxes boxes(a, part);
  const auto load = [&](u32 to, const TensorMap* map, int channel, const Point& p) {
    in_map_order(a, p, [&](auto... pixel) { tma_load(to, map, ring.full(), channel, pixel...); });
  };
  for (u32 tile = part.split, term = 0; tile < a.tile_count;
       term = (term + 1) % TERMS, tile += term == 0 ? a.splits : 0) {
    const TensorMap *x_map = maps.x + (term == 1), *y_map = maps.y + (term == 2);
    const Point p = start_of_y(a, tile);
    ring.wait_empty();
    barrier_expect(ring.full(), (boxes.end - boxes.first) * a.box_bytes + Y_CHUNKS * a.y_bytes);
#pragma unroll 1
    for (int i = boxes.first; i < boxes.end; ++i) {
      const Box& box = a.boxes[i];
      load(ring.data() + (i - boxes.first) * a.box_pitch, x_map, boxes.x_channel + box.channel, start_of_x(a, p, box));
    }
#pragma unroll 1
    for (int i = 0; i < Y_CHUNKS; ++i)
      load(ring.data() + a.y_start + i * a.y_bytes, y_map, boxes.y_channel + i * Y_CHUNK, p);
    ring.next();
  }
}

// Takes two steps of 16 pixels at a time. A stage is released when the next one's first products are under way.
DEV void multiply(const HaloGradientArguments& a, Ring& ring, int first_block, int tiles, float (&sums)[BLOCKS][SUMS]) {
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

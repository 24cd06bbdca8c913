// The loads of gradient_halo.cu on Hopper, which one thread asks of TMA.
#pragma once

#include "cuda/device/hopper.cuh"
#include "cuda/gradient/halo/gradient_work.cuh"

constexpr int FILLERS = 1;

struct Maps {
  TensorMap x, y;
};

DEV void load_tiles(const HaloGradientArguments& a, const Maps& maps, Ring ring) {
  const Part part = part_of(a);
  const Boxes boxes(a, part);
  const auto load = [&](u32 to, const TensorMap* map, int channel, const Point& p) {
    in_map_order(a, p, [&](auto... pixel) { tma_load(to, map, ring.full(), channel, pixel...); });
  };
  for (u32 tile = part.split; tile < a.tile_count; tile += a.splits) {
    const Point p = start_of_y(a, tile);
    ring.wait_empty();
    barrier_expect(ring.full(), (boxes.end - boxes.first) * a.box_bytes + Y_CHUNKS * a.y_bytes);
#pragma unroll 1
    for (int i = boxes.first; i < boxes.end; ++i) {
      const Box& box = a.boxes[i];
      load(ring.data() + (i - boxes.first) * a.box_pitch, &maps.x, boxes.x_channel + box.channel,
           start_of_x(a, p, box));
    }
#pragma unroll 1
    for (int i = 0; i < Y_CHUNKS; ++i)
      load(ring.data() + a.y_start + i * a.y_bytes, &maps.y, boxes.y_channel + i * Y_CHUNK, p);
    ring.next();
  }
}

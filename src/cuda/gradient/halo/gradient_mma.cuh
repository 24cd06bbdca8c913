// The two sides of gradient_halo.cu on other chips: a warpgroup loads by cp.async, and mma.sync multiplies. Each warp
// takes the 16 rows of every block that wgmma would give it, which lie in one atom.
#pragma once

#include "cuda/device/box_copier.cuh"
#include "cuda/gradient/halo/gradient_work.cuh"

constexpr int FILLERS = 128;

using Maps = GradientBoxMaps;

// The places of a block's boxes of one tensor, in their order. Each lane works out one of the next 32.
class Places {
 public:
  DEV Places(const BoxMap& map, u32 in_stage) : mine(map, nullptr), in_stage(in_stage) {}

  // place(the stage, counted from the block's first; the box within it) may be asked about stages past the last.
  template <class Place>
  DEV BoxPlace next(u32 stage, u32 box, Place place) {
    if (taken % 32 == 0) {
      box += threadIdx.x % 32;
      mine = place(stage + box / in_stage, box % in_stage);
    }
    return mine.of_lane(taken++ % 32);
  }

 private:
  BoxPlace mine;
  u32 in_stage, taken = 0;
};

// The last unit of a pixel may pass its last channel. What lies there goes into sums that are never stored.
DEV void produce(const HaloGradientArguments& a, const Maps& maps, Ring ring, int) {
  const BoxCopier<X_ROW, FILLERS, kMaxCopiedUnitsOfX> x(maps.x, threadIdx.x % FILLERS);
  const BoxCopier<Y_ROW, FILLERS, kMaxCopiedUnitsOfY> y(maps.y, threadIdx.x % FILLERS);
  const Part part = part_of(a);
  const Boxes boxes(a, part);
  const auto place = [&](const BoxMap& map, const char* data, int channel, const Point& p) {
    return in_map_order(a, p, [&](auto... pixel) { return BoxPlace(map, data).with(map, channel / 8, pixel...); });
  };
  const auto place_x = [&](u32 stage, u32 index) {
    const Box& box = a.boxes[boxes.first + index];
    return place(maps.x, stage % TERMS == 1 ? maps.x_low : maps.x.data, boxes.x_channel + box.channel,
                 start_of_x(a, start_of_y(a, part.split + stage / TERMS * a.splits), box));
  };
  const auto place_y = [&](u32 stage, u32 index) {
    return place(maps.y, stage % TERMS == 2 ? maps.y_low : maps.y.data, boxes.y_channel + index * Y_CHUNK,
                 start_of_y(a, part.split + stage / TERMS * a.splits));
  };
  Places x_places(maps.x, boxes.end - boxes.first), y_places(maps.y, Y_CHUNKS);
  const u32 stages = (a.tile_count - part.split + a.splits - 1) / a.splits * TERMS;
#pragma unroll 1
  for (u32 stage = 0; stage < stages; ++stage) {
    ring.wait_empty();
#pragma unroll 1
    for (int i = 0; i < boxes.end - boxes.first; ++i)
      x.copy(ring.data() + i * a.box_pitch, x_places.next(stage, i, place_x));
#pragma unroll 1
    for (int i = 0; i < Y_CHUNKS; ++i)
      y.copy(ring.data() + a.y_start + i * a.y_bytes, y_places.next(stage, i, place_y));
    barrier_arrive_after_copies(ring.full());
    ring.next();
  }
  finish_copies();
}

DEV void multiply(const HaloGradientArguments& a, Ring& ring, int first_block, int tiles, float (&sums)[BLOCKS][SUMS]) {
  // The shuffle lets the blocks' offsets stay in uniform registers.
  const u32 lane = threadIdx.x % 32, row = __shfl_sync(~0u, threadIdx.x / 32 % 4 * 16, 0);
  u32 blocks[BLOCKS];
#pragma unroll
  for (int b = 0; b < BLOCKS; ++b) {
    const u32 block = a.blocks[first_block + b];
    blocks[b] = ((block & 0xffff) + row / ATOM * (block >> 16)) * 16 + row % ATOM * 2;
  }
#pragma unroll 1
  for (; tiles > 0; --tiles) {
    const u32 x = ring.data() + lane % 8 * X_ROW + lane / 8 % 2 * 16;
    u32 y = swizzled<Y_ROW>(ring.data() + a.y_start + lane % 16 * Y_ROW + lane / 16 * 16);
    u32 pixels;
    const auto aim = [&](int s) { pixels = x + ((a.steps[s] & 0xffff) + lane / 16 * (a.steps[s] >> 16)) * 16; };
    const auto rows = [&](int b, u32(&fragment)[4]) {
      load_matrices<true>(fragment, swizzled<X_ROW>(pixels + blocks[b]));
    };
    const auto columns = [&](int column, auto& fragment) {
      load_matrices<true>(fragment, (y ^ column % Y_CHUNK * 2) + column / Y_CHUNK * a.y_bytes);
    };
    WarpStep<OPERAND, BLOCKS, COLUMNS> step;
    aim(0);
    ring.wait_full();
    step.begin(rows, columns);
#pragma unroll 1
    for (int s = 2; s <= a.step_count; s += 2) {
      step.finish(sums, 0, rows, columns);
      aim(s - 1), y += 16 * Y_ROW;
      step.begin(rows, columns);
      step.finish(sums, 0, rows, columns);
      // After the last step, that one is begun again in vain.
      aim(least(s, a.step_count - 1)), y += s < a.step_count ? 16 * Y_ROW : 0;
      step.begin(rows, columns);
    }
    barrier_arrive(ring.empty());
    ring.next();
  }
}

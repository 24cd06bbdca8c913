// The two sides of gradient_halo.cu on other chips: a warpgroup loads by cp.async, and mma.sync multiplies. Each warp
// takes the 16 rows of every block that wgmma would give it.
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
DEV void produce(const HaloGradientArguments& a, const Maps& maps, const Rings& rings, int) {
  Ring ring = rings.tiles;
  const BoxCopier<X_ROW, FILLERS, kMaxCopiedUnitsOfX> x(maps.x, threadIdx.x % FILLERS);
  const BoxCopier<Y_ROW, FILLERS, kMaxCopiedUnitsOfY> y(maps.y, threadIdx.x % FILLERS);
  const Part part = part_of(a);
  const Boxes boxes(a, part);
  const auto place = [&](const BoxMap& map, int channel, const Point& p) {
    return in_map_order(
        a, p, [&](auto... pixel) { return BoxPlace(map, map.data).with(map, channel / (16 / SIZE), pixel...); });
  };
  const auto place_x = [&](u32 stage, u32 index) {
    const Box& box = a.boxes[boxes.first + index];
    return place(maps.x, boxes.x_channel + box.channel,
                 start_of_x(a, start_of_y(a, part.split + stage * a.splits), box));
  };
  const auto place_y = [&](u32 stage, u32 index) {
    return place(maps.y, boxes.y_channel + index * Y_CHUNK, start_of_y(a, part.split + stage * a.splits));
  };
  Places x_places(maps.x, boxes.end - boxes.first), y_places(maps.y, Y_CHUNKS);
  const u32 stages = (a.tile_count - part.split + a.splits - 1) / a.splits;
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

DEV void multiply(const HaloGradientArguments& a, Rings& rings, int first_block, int tiles,
                  float (&sums)[BLOCKS][SUMS]) {
  constexpr bool FLOATS = SIZE == 4;
  constexpr int STEP_BYTES = 32 / SIZE * Y_ROW;
  Ring& ring = rings.tiles;
  const u32 lane = threadIdx.x % 32;
  const WarpRows blocks(a, first_block);
#pragma unroll 1
  for (; tiles > 0; --tiles) {
    const u32 x = ring.data() + (FLOATS ? place_of_float<X_ROW>() : lane % 8 * X_ROW + lane / 8 % 2 * 16);
    u32 y = ring.data() + a.y_start, pixels;
    y = FLOATS ? y + place_of_float<Y_ROW>() : swizzled<Y_ROW>(y + lane % 16 * Y_ROW + lane / 16 * 16);
    const auto aim = [&](int s) {
      pixels = x + ((a.steps[s] & 0xffff) + (FLOATS ? 0 : lane / 16) * (a.steps[s] >> 16)) * 16;
    };
    const auto rows = [&](int b, u32(&fragment)[4]) {
      if constexpr (FLOATS) load_floats<X_ROW, true>(fragment, pixels + blocks.offsets[b]);
      if constexpr (!FLOATS) load_matrices<true>(fragment, swizzled<X_ROW>(pixels + blocks.offsets[b]));
    };
    const auto columns = [&](int column, auto& fragment) {
      if constexpr (FLOATS && sizeof(fragment) == 16) {
        load_floats<Y_ROW, false>(fragment, y + column % Y_CHUNK * 4 + column / Y_CHUNK * a.y_bytes);
      } else {
        load_matrices<true>(fragment, (y ^ column % Y_CHUNK * 2) + column / Y_CHUNK * a.y_bytes);
      }
    };
    WarpStep<OPERAND, BLOCKS, COLUMNS> step;
    aim(0);
    ring.wait_full();
    step.begin(rows, columns);
#pragma unroll 1
    for (int s = 2; s <= a.step_count; s += 2) {
      step.finish(sums, 0, rows, columns);
      aim(s - 1), y += STEP_BYTES;
      step.begin(rows, columns);
      step.finish(sums, 0, rows, columns);
      // After the last step, that one is begun again in vain.
      aim(least(s, a.step_count - 1)), y += s < a.step_count ? STEP_BYTES : 0;
      step.begin(rows, columns);
    }
    barrier_arrive(ring.empty());
    ring.next();
  }
}

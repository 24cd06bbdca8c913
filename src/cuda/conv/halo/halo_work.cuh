// What the producers and the consumers of halo.cu agree on: the items of work, and the rings in shared memory.
//
// A stage of the input ring holds the rows of a box, PLANE_BYTES each and swizzled, as prologue.cuh leaves them. A
// loader is a type that fills the stages in the order of `for_each_stage`. It has:
//   REGISTERS     that each producer thread keeps, where it can hand the others over
//   FILLERS       arrivals that make a stage full
//   RAW_STAGES    whether the raw ring has memory, and not only barriers
//   READS_MAP     whether it uses the tensor map
//   init(shared)  sets up the raw ring's barriers of stage threadIdx.x
//   produce(a, map, shared, warp)   is run by every producer warp
#pragma once

#include "cuda/device/gather.cuh"
#if WGMMA
#include "cuda/device/hopper.cuh"
using Map = TensorMap;
struct Maps {
  Map x, weights;
};
#else
#include "cuda/device/box_copier.cuh"
using Map = BoxMap;
struct Maps {
  Map x;
};
#endif

constexpr int TILES_ACROSS = GROUPS * COLUMN_TILES;
// Of the producer warps, the last loads the weights, which keeps it busy only if they are streamed.
constexpr int PRODUCER_WARPS = PRODUCERS * 4, INPUT_WARPS = PRODUCER_WARPS - STREAM, SUMS = TILE_COLUMNS / 2;
constexpr int THREADS = (CONSUMERS + PRODUCERS) * 128, LAUNCH_REGISTERS = 65536 / THREADS / 8 * 8;

// Each block of a blocked x is copied into a plane of its own. Any other stage is one plane.
constexpr int PLANES = ROW_BYTES / PLANE_BYTES, PLANE_UNITS = PLANE_BYTES / 16;
DEV u32 plane_pitch(const HaloArguments& a) { return u32(a.stage_bytes) / PLANES; }

// A tile of pixels times a tile of columns, over a range of the reduction's chunks.
struct Item {
  Point corner;
  ColumnTile columns;
  int split, first_chunk, end_chunk;
};

// Column tiles run fastest, so that the blocks which share an input tile read it at the same time. When weights are
// streamed they also rotate, or a block could be left with the phase that has the most taps in every round.
DEV Item locate(const HaloArguments& a, u32 index) {
  const int split = SPLIT ? peel(index, a.splits) : 0;
  const u32 pixel_tile = index / TILES_ACROSS, turn = STREAM && !ONE_CLASS ? divide(pixel_tile, a.rotation) : 0;
  const Point p = unflatten(pixel_tile, a.tiles);
  const int first = split * a.chunks_per_split;
  return {{p.n * a.tile[0], p.z * a.tile[1], p.y * a.tile[2], p.x * a.tile[3]},
          column_tile((index + turn) % TILES_ACROSS, a.classes),
          split,
          first,
          SPLIT ? least(first + a.chunks_per_split, CHUNKS) : CHUNKS};
}

// Calls visit(window, the input pixel of its first row) for each window of the item.
template <class Visit>
DEV void for_each_window(const HaloArguments& a, const Item& item, Visit visit) {
  const auto in_padding = [&](int axis, int start, int step, int fold_reach) {
    return start >= a.tensors.in[axis] || start + int(a.box[axis].value - 1) * step + fold_reach < 0;
  };
#pragma unroll 1
  for (int w = a.first_window[item.columns.tile_class]; w < a.first_window[item.columns.tile_class + 1]; ++w) {
    const Window& window = a.windows[w];
    const Point start = {item.corner.n, item.corner.z * IN_STEP_Z + window.origin[0],
                         item.corner.y * IN_STEP_Y + window.origin[1], item.corner.x * IN_STEP_X + window.origin[2]};
    // Consumers that take turns count on every item having the same number of stages, and a sum that starts from
    // x's zero point times all weights counts on every tap.
    if (STREAM && !X_ZERO_POINT &&
        (in_padding(0, start.z, IN_STEP_Z, (FOLD_Z - 1) * FOLD_STEP_Z) ||
         in_padding(1, start.y, IN_STEP_Y, (FOLD_Y - 1) * FOLD_STEP_Y) ||
         in_padding(2, start.x, IN_STEP_X, (FOLD_X - 1) * FOLD_STEP_X))) {
      continue;
    }
    visit(window, start);
  }
}

// The same with each chunk, which gives the item's stages.
template <class Visit>
DEV void for_each_stage(const HaloArguments& a, const Item& item, Visit visit) {
  for_each_window(a, item, [&](const Window& window, const Point& start) {
#pragma unroll 1
    for (int chunk = item.first_chunk; chunk < item.end_chunk; ++chunk) visit(window, start, chunk);
  });
}

// With resident weights.
DEV int stages_of(const HaloArguments& a, const Item& item) {
  return (a.first_window[item.columns.tile_class + 1] - a.first_window[item.columns.tile_class]) * CHUNKS;
}

// Where a row of a stage lies within its box.
DEV Point row_in_box(const HaloArguments& a, u32 row) {
  const int inner = peel(row, a.inner_images);
  Point p = unflatten(row, a.box);
  p.n = p.n * a.inner_images.value + inner;
  return p;
}

// Calls visit(slot, its input offset) for each tap of a panel, until that returns false.
template <class Visit>
DEV void for_each_tap(const HaloArguments& a, const Item& item, int panel, Visit visit) {
#pragma unroll 1
  for (int w = a.first_window[item.columns.tile_class]; w < a.first_window[item.columns.tile_class + 1]; ++w) {
    const Window& window = a.windows[w];
#pragma unroll 1
    for (int s = window.bounds[panel]; s < window.bounds[panel + 1]; ++s) {
      const Point p = row_in_box(a, (a.steps[s] & 0xffff) / PLANE_UNITS);
      const short* origin = window.origin;
      if (!visit(a.steps[s] >> 16,
                 {0, origin[0] + p.z * IN_STEP_Z, origin[1] + p.y * IN_STEP_Y, origin[2] + p.x * IN_STEP_X}))
        return;
    }
  }
}

// Where one plane of a stage starts in a map whose tensor has blocks of BLOCK channels, or none if that is 0.
// Constants: BLOCKS_REPLACE_Z.
template <int BLOCK>
struct PlaneStart {
  Point p;
  u32 channel;

  DEV PlaneStart(const HaloArguments& a, const Item& item, const Point& start, int chunk, int plane)
      : p(start), channel((item.columns.group * CHUNKS + chunk) * CHUNK + plane * (CHUNK / PLANES)) {
    if constexpr (BLOCK > 0) {
      const int block = channel / most(BLOCK, 1);
      channel -= block * BLOCK;
      if (BLOCKS_REPLACE_Z) p.z = block;
      if (!BLOCKS_REPLACE_Z) p.n = p.n * a.blocks_between_images + block;
    }
  }
};

// Masks a stage whose box starts at `start`, by WARPS warps. Returns whether it has any padding.
template <int WARPS>
DEV bool mask_stage(const HaloArguments& a, u32 stage, const Point& start, int warp) {
  const u32 word = padding_word(a.tensors);
  const auto is_inside = [&](int z, int y, int x) {
    return in_image(a.tensors, {0, start.z + z * IN_STEP_Z, start.y + y * IN_STEP_Y, start.x + x * IN_STEP_X});
  };
  if (is_inside(0, 0, 0) && is_inside(a.box[0].value - 1, a.box[1].value - 1, a.box[2].value - 1)) return false;
  // Other warps may still be transforming these rows.
  if constexpr (TRANSFORMS) asm volatile("barrier.sync 1, %0;" ::"n"(WARPS * 32) : "memory");
#pragma unroll 1
  for (u32 row = warp * 32 + threadIdx.x % 32; row < a.rows.value; row += WARPS * 32) {
    const Point p = row_in_box(a, row);
    if (is_inside(p.z, p.y, p.x)) continue;
#pragma unroll
    for (int u = 0; u < ROW_UNITS; ++u) {
      store_shared(
          swizzled<PLANE_BYTES>(stage + u / PLANE_UNITS * plane_pitch(a) + row * PLANE_BYTES + u % PLANE_UNITS * 16),
          {word, word, word, word});
    }
  }
  return true;
}

// [barriers][bins and raw stages, if the loader has them][input stages][weights]. Resident weights are a ring of one
// stage that is filled once.
struct Shared {
  u32 bins, turns;
  Ring raw, input, weights;

  DEV Shared(const HaloArguments& a, u32 base, bool raw_stages)
      : bins(base + kBarrierBytes),
        turns(base + kMaxStages * 48),
        raw{base, bins + (raw_stages ? kBinBytes : 0), u32(a.raw_bytes), u32(a.raw_stages)},
        input{base + kMaxStages * 16, raw.start + (raw_stages ? a.raw_bytes * a.raw_stages : 0), u32(a.stage_bytes),
              a.stages.value},
        weights{base + kMaxStages * 32, input.start + a.stage_bytes * a.stages.value, BLOCK_BYTES,
                u32(a.weight_stages)} {}

  // The block that a step multiplies this chunk by. Streamed blocks come in the steps' order.
  DEV u32 weights_of(u32 step, int chunk) const {
    return STREAM ? weights.data() : weights.start + ((step >> 16) * CHUNKS + chunk) * BLOCK_BYTES;
  }
};

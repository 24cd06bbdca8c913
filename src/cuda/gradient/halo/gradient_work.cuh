// What the producers and the consumers of gradient_halo.cu agree on: a block's part of the weights, and its stages.
#pragma once

#include "cuda/device/barriers.cuh"
#include "cuda/gradient/gradient_sum.cuh"

constexpr int SUMS = COLUMNS / 2;
constexpr int ATOM = X_ROW / SIZE, ATOMS = 64 / ATOM, Y_CHUNK = Y_ROW / SIZE, Y_CHUNKS = COLUMNS / Y_CHUNK;
constexpr int TURNERS = 96;  // threads, with TURNS

constexpr int THREADS = (CONSUMERS + 1) * 128, LAUNCH_REGISTERS = 65536 / THREADS / 8 * 8;
constexpr int PRODUCER_REGISTERS = TURNS ? 40 : 32;
constexpr int CONSUMER_REGISTERS = (LAUNCH_REGISTERS * (CONSUMERS + 1) - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;

// [barriers][turned tiles of y, with TURNS][stages of both tensors as they lie]
struct Rings {
  Ring turned, tiles;

  DEV Rings(const HaloGradientArguments& a, u32 base)
      : turned{base + kMaxStages * 16, base + kBarrierBytes, TURNS ? Y_CHUNKS * u32(a.y_bytes) : 0, kTurnedStages},
        tiles{base, turned.start + kTurnedStages * turned.stage_bytes, u32(a.stage_bytes), u32(a.stages)} {}
};

// Each bit of a column has its own bit of the channel, so the parts of a sum may be mapped one by one.
DEV constexpr int channel_of_column(int column) {
  constexpr int QUADS = Y_CHUNK / 4;
  return TURNS ? column / Y_CHUNK * Y_CHUNK + column % QUADS * 4 + column % Y_CHUNK / QUADS : column;
}

// Channels count from the bundle's first.
struct Part {
  int row_class, first_column, first_channel, first_group, split;
};

// Splits run slowest, so that the blocks which read the same pixels run together.
DEV Part part_of(const HaloGradientArguments& a) {
  u32 index = blockIdx.x;
  const int row_class = peel(index, a.classes), column_tile = peel(index, a.column_tiles);
  const int row_tile = peel(index, a.row_tiles), bundle = peel(index, a.bundles);
  return {row_class, column_tile * COLUMNS, row_tile * a.tile_channels, bundle * a.bundle_groups, int(index)};
}

// The boxes that a block loads for each tile.
struct Boxes {
  int first, end, x_channel, y_channel;

  DEV Boxes(const HaloGradientArguments& a, const Part& part)
      : first(a.first_box[part.row_class]),
        end(a.first_box[part.row_class + 1]),
        x_channel(part.first_group * a.group_in.value + part.first_channel),
        y_channel(part.first_group * a.group_out + part.first_column) {}
};

DEV Point start_of_y(const HaloGradientArguments& a, u32 tile) {
  const Point at = unflatten(tile, a.tiles);
  return {at.n * a.tile[0], at.z * a.tile[1], at.y * a.tile[2], at.x * a.tile[3]};
}

DEV Point start_of_x(const HaloGradientArguments& a, const Point& p, const Box& box) {
  return {p.n, p.z * a.step[0] + box.origin[0] - a.pad[0], p.y * a.step[1] + box.origin[1] - a.pad[1],
          p.x * a.step[2] + box.origin[2] - a.pad[2]};
}

// The bytes from a step's first pixel to the 16 rows that the warp has of each block. They lie in one atom.
struct WarpRows {
  u32 offsets[BLOCKS];

  DEV WarpRows(const HaloGradientArguments& a, int first_block) {
    // The shuffle lets them stay in uniform registers.
    const u32 row = __shfl_sync(~0u, threadIdx.x / 32 % 4 * 16, 0);
#pragma unroll
    for (int b = 0; b < BLOCKS; ++b) {
      const u32 block = a.blocks[first_block + b];
      offsets[b] = ((block & 0xffff) + row / ATOM * (block >> 16)) * 16 + row % ATOM * SIZE;
    }
  }
};

// From the first of 8 pixels by 16 channels to the lane's first float. It takes an even pixel and the next, so that
// each load meets all banks.
template <int ROW>
DEV u32 place_of_float() {
  return threadIdx.x % 4 * 2 * ROW + threadIdx.x % 32 / 4 * 4;
}

// The operand of a product in tf32 that has those 16 channels as its ROWS, or else those of two as their columns.
template <int ROW, bool ROWS>
DEV void load_floats(u32 (&fragment)[4], u32 at) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int pixel = ROWS ? i / 2 : i % 2, octet = ROWS ? i % 2 : i / 2;
    asm volatile("ld.shared.u32 %0, [%1];"
                 : "=r"(fragment[i])
                 : "r"(swizzled<ROW>(at + pixel * ROW) ^ octet * 32)
                 : "memory");
  }
#pragma unroll
  for (u32& word : fragment) word = in_tf32(word);
}

// Calls take(a pixel's coordinates in the order of the maps).
template <class Take>
DEV auto in_map_order(const HaloGradientArguments& a, const Point& p, Take take) {
  const bool inner = a.images_inner;
  return take(inner ? p.n : p.x, inner ? p.x : p.y, inner ? p.y : p.z, inner ? p.z : p.n);
}

// What the producers and the consumers of gradient_halo.cu agree on: a block's part of the weights, and its stages.
#pragma once

#include "cuda/device/barriers.cuh"
#include "cuda/gradient/gradient_sum.cuh"

constexpr int SUMS = COLUMNS / 2;
constexpr int ATOM = X_ROW / 2, ATOMS = 64 / ATOM, Y_CHUNK = Y_ROW / 2, Y_CHUNKS = COLUMNS / Y_CHUNK;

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

// The boxes that a block loads for each tile. With three TERMS, the second has x's low half and the third y's.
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

// Calls take(a pixel's coordinates in the order of the maps).
template <class Take>
DEV auto in_map_order(const HaloGradientArguments& a, const Point& p, Take take) {
  const bool inner = a.images_inner;
  return take(inner ? p.n : p.x, inner ? p.x : p.y, inner ? p.y : p.z, inner ? p.z : p.n);
}

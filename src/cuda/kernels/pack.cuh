// Packs weights and bias into the layout of columns.cuh. A thread writes 16 bytes. Adjacent threads follow the order of
// the caller's weights, as far as they can while writing whole sectors.
// Constants: TRANSPOSED, MERGED groups of the layer in each of ours (a block-diagonal filter), MOST_SLOTS in a class.
#pragma once

#include "gather.cuh"

// The kernel position that takes input `offset` to `phase`, or -1.
DEV int kernel_position(const PackArguments& a, int axis, int phase, int offset) {
  const Geometry& g = a.geometry;
  const int pad = g.pad[axis], spread = TRANSPOSED ? phase - a.shift[axis] + pad - offset * g.stride[axis]
                                                   : offset + pad - phase * g.stride[axis];
  const int position = g.dilation[axis] == 1 ? spread : spread % g.dilation[axis] == 0 ? spread / g.dilation[axis] : -1;
  return within(position, g.kernel[axis]) ? position : -1;
}

KERNEL __launch_bounds__(256) pack(const __grid_constant__ PackArguments a) {
  constexpr u32 TILES = GROUPS * COLUMN_TILES, UNITS = CHUNKS * ROW_UNITS, GROUP_IN = CIN / MERGED,
                GROUP_OUT = COUT / MERGED;
  const WeightSource& s = a.source;
  const u32 thread = blockIdx.x * 256 + threadIdx.x;
  follow_previous_kernel();

  if (thread < TILES * TILE_COLUMNS) {
    const Column c = decode_column(permuted(thread % (COLUMN_TILES * TILE_COLUMNS)));
    const i64 channel = i64(thread / (COLUMN_TILES * TILE_COLUMNS)) * COUT + c.channel;
    reinterpret_cast<float*>(s.packed + WEIGHT_BYTES)[thread] =
        c.real && s.bias ? load_any(s.bias_type, s.bias, channel * s.bias_stride) : 0;
  }

  u32 rest = thread;
  const auto take = [&](u32 count) {
    const u32 taken = rest % count;
    rest /= count;
    return taken;
  };
  u32 slot, column, unit, which;
  if (a.depth_first) {
    column = take(2), slot = take(MOST_SLOTS), unit = take(UNITS), column += take(PANEL / 2) * 2, which = take(TILES);
  } else {
    slot = take(MOST_SLOTS), column = take(8), which = take(TILES), column += take(PANEL / 8) * 8, unit = take(UNITS);
  }
  const ColumnTile tile = column_tile(which, a.table.classes);
  const u32 index = a.table.first[tile.tile_class] + slot;
  if (rest > 0 || index >= a.table.first[tile.tile_class + 1]) return;

  const Slot& at = a.table.slots[index];
  const Column c = decode_column(tile.tile * TILE_COLUMNS + permuted(at.panel * PANEL + column));
  const u32 member = u32(c.channel) / GROUP_OUT;
  const char* filter =
      advance(s.w, (i64(tile.group) * MERGED + member) * s.group_stride + u32(c.channel) % GROUP_OUT * s.out_stride);
  Bits<SIZE> loaded[UNIT];
#pragma unroll
  for (int e = 0; e < UNIT; ++e) {
    const Folded f = unfold(unit * UNIT + e);
    const int z = kernel_position(a, 0, c.z, at.offset[0] + f.z), y = kernel_position(a, 1, c.y, at.offset[1] + f.y),
              x = kernel_position(a, 2, c.x, at.offset[2] + f.x), in = f.channel - member * GROUP_IN;
    loaded[e] = load_if<SIZE>(c.real && unit * UNIT + e < DEPTH && (z | y | x) >= 0 && within(in, GROUP_IN),
                              advance(filter, in * s.in_stride + z * s.stride[0] + y * s.stride[1] + x * s.stride[2]));
  }
  float values[UNIT];
#pragma unroll
  for (int e = 0; e < UNIT; ++e) values[e] = widen<TYPE>(loaded[e], 0);
  store_if(true, s.packed + tile.weights + ((i64(slot) * UNITS + unit) * PANEL + column) * 16, narrow<OPERAND>(values));
}

// Packs weights and bias into the layout of columns.cuh. A thread writes 16 bytes. Adjacent threads follow the order of
// the caller's weights, as far as they can while writing whole sectors.
// Constants: TRANSPOSED, KERNEL_*, STRIDE_*, DILATION_*, MERGED groups of the layer in each of ours (a block-diagonal
// filter), MOST_SLOTS in a class.
#pragma once

#include "cuda/device/fingerprint.cuh"
#include "cuda/device/fp8.cuh"
#include "cuda/device/gather.cuh"
#include "cuda/device/holes.cuh"

// The kernel position that takes input `offset` to `phase`, or -1.
template <int EXTENT, int STRIDE, int DILATION>
DEV int kernel_position(int lead, int phase, int offset) {
  const u32 spread = TRANSPOSED ? lead + phase - offset * STRIDE : lead + offset - phase * STRIDE;
  return (spread % DILATION == 0) & (spread < EXTENT * DILATION) ? spread / DILATION : -1;
}

// The lanes want different slots, which the constant cache would serve one after another. Hiding where the address
// points makes this an ordinary load.
DEV Slot slot_at(const SlotTable& table, u32 index) {
  u32 lo, hi;
  const Slot* address = table.slots + index;
  asm("{.reg .b64 a; .reg .b32 z; mov.u32 z, %%tid.z; cvt.u64.u32 a, z; xor.b64 a, a, %2; ld.v2.u32 {%0,%1}, [a];}"
      : "=r"(lo), "=r"(hi)
      : "l"(address));
  return {{short(lo), short(lo >> 16), short(hi)}, u8(hi >> 16), u8(hi >> 24)};
}

// Of the index-th of ALL_COLUMNS.
DEV u32& largest_weight(const WeightSource& s, u32 index) {
  return reinterpret_cast<u32*>(s.packed + WEIGHT_BYTES)[kLargestWeights * ALL_COLUMNS + index];
}

template <int N>
DEV Bits<16> operand_bits(const Sum (&values)[N], const WeightSource& s, u32 column) {
  if constexpr (QUANTIZED) {
    return pack_bytes(values);
  } else if constexpr (FP8) {
    return to_fp8<N>(values, Fp8Scale(largest_weight(s, column)).factor());
  } else {
    return narrow<OPERAND>(values);
  }
}

// Weights of type GIVEN, as values that x's type holds.
template <int GIVEN>
DEV void load_unit(Sum (&values)[UNIT], const WeightSource& s, const bool (&live)[UNIT], const i64 (&offsets)[UNIT]) {
  constexpr int BYTES = bytes_of(GIVEN);
  Bits<BYTES> loaded[UNIT];
#pragma unroll
  for (int e = 0; e < UNIT; ++e) loaded[e] = load_if<BYTES>(live[e], advance<BYTES>(s.w, offsets[e]));
#pragma unroll
  for (int e = 0; e < UNIT; ++e) {
    values[e] = widen<GIVEN>(loaded[e], 0);
    if constexpr (SIZE == 2 && GIVEN != TYPE && OPERAND != TYPE) values[e] = rounded<TYPE>(values[e]);
  }
}

// Eight adjacent weights in x's type, which has 16 bits.
DEV Bits<16> load_run(const WeightSource& s, bool live, i64 offset) {
  if (s.type != kFloat32) return load_if<16>(live, advance<2>(s.w, offset));
  const Bits<16> halves[2] = {load_if<16>(live, advance<4>(s.w, offset)),
                              load_if<16>(live, advance<4>(s.w, offset + 4))};
  float values[8];
#pragma unroll
  for (int e = 0; e < 8; ++e) values[e] = widen<kFloat32>(halves[e / 4], e % 4);
  return narrow < SIZE == 2 ? TYPE : kFloat16 > (values);
}

// The channel, over all groups, of the index-th of ALL_COLUMNS.
DEV i64 channel_of_column(u32 index) {
  const Column c = decode_column(permuted(index % (COLUMN_TILES * TILE_COLUMNS)));
  return i64(index / (COLUMN_TILES * TILE_COLUMNS)) * COUT + (c.real ? c.channel : 0);
}

DEV void pack_column(const WeightSource& s, u32 index) {
  const i64 channel = channel_of_column(index);
  float* to = reinterpret_cast<float*>(s.packed + WEIGHT_BYTES) + index;
  const float bias = QUANTIZED ? __uint_as_float(bias_bits(s, channel))
                     : s.bias  ? load_any(s.bias_type, s.bias, channel * s.bias_stride)
                               : 0;
  if constexpr (!X_ZERO_POINT) to[kStarts * ALL_COLUMNS] = FLOAT_BIAS || MULTIPLIES_FLOATS ? 0 : bias;
  if constexpr (QUANTIZED || MULTIPLIES_FLOATS) {
    constexpr i64 SAFE_BIAS = 0x7fffffff - i64(MOST_SLOTS) * DEPTH * 255 * 255;
    to[kMultipliers * ALL_COLUMNS] =
        multiplier_of(s, channel) * (FP8 ? Fp8Scale(largest_weight(s, index)).of_weights() : 1);
    to[kBiases * ALL_COLUMNS] = INT_BIAS && llabs(__float_as_int(bias)) <= SAFE_BIAS ? 0 : bias;
  }
}

DEV void pack_unit(const PackArguments& a, u32 thread) {
  constexpr u32 TILES = GROUPS * COLUMN_TILES, UNITS = CHUNKS * ROW_UNITS, GROUP_IN = CIN / MERGED,
                GROUP_OUT = COUT / MERGED;
  const WeightSource& s = a.source;
  if (thread < ALL_COLUMNS) pack_column(s, thread);

  u32 rest = thread;
  const auto take = [&](u32 count) {
    const u32 taken = rest % count;
    rest /= count;
    return taken;
  };
  u32 slot, column, unit, which;
  if (a.order == kOutputs) {
    column = take(PANEL), unit = take(UNITS), slot = take(MOST_SLOTS), which = take(TILES);
  } else if (a.order >= kInputs) {
    column = take(8), unit = take(UNITS), slot = take(MOST_SLOTS), column += take(PANEL / 8) * 8, which = take(TILES);
  } else if (a.order == kTapsThenInputs) {
    column = take(2), slot = take(MOST_SLOTS), unit = take(UNITS), column += take(PANEL / 2) * 2, which = take(TILES);
  } else {
    slot = take(MOST_SLOTS), column = take(8), which = take(TILES), column += take(PANEL / 8) * 8, unit = take(UNITS);
  }
  const ColumnTile tile = column_tile(which, a.table.classes);
  const u32 index = a.table.first[tile.tile_class] + slot;
  if (rest > 0 || index >= a.table.first[tile.tile_class + 1]) return;

  const Slot at = slot_at(a.table, index);
  const Column c = decode_column(tile.tile * TILE_COLUMNS + permuted(at.panel * PANEL + column));
  const u32 member = u32(c.channel) / GROUP_OUT;
  const i64 filter = (i64(tile.group) * MERGED + member) * s.group_stride + u32(c.channel) % GROUP_OUT * s.out_stride;
  char* to = s.packed + tile.weights + ((i64(slot) * UNITS + unit) * PANEL + column) * 16;
  // Whether the thread's element e is a weight at all, and which of the caller's.
  const auto find = [&](int e, i64& offset) {
    const Folded f = unfold(unit * UNIT + e);
    const int z = kernel_position<KERNEL_Z, STRIDE_Z, DILATION_Z>(a.lead[0], c.z, at.offset[0] + f.z),
              y = kernel_position<KERNEL_Y, STRIDE_Y, DILATION_Y>(a.lead[1], c.y, at.offset[1] + f.y),
              x = kernel_position<KERNEL_X, STRIDE_X, DILATION_X>(a.lead[2], c.x, at.offset[2] + f.x),
              in = f.channel - member * GROUP_IN;
    offset = filter + z * s.stride[0] + y * s.stride[1] + x * s.stride[2] + in * s.in_stride;
    return c.real & (unit * UNIT + e < DEPTH) & ((z | y | x) >= 0) & within(in, GROUP_IN);
  };
  if (SIZE == 2 && OPERAND == TYPE && GROUP_IN % UNIT == 0 && a.order == kInputRuns) {
    i64 offset;
    const bool live = find(0, offset);
    return store_if(true, to, mark_holes(load_run(s, live, offset), [&](int) { return live; }));
  }
  i64 offsets[UNIT];
  bool live[UNIT];
#pragma unroll
  for (int e = 0; e < UNIT; ++e) live[e] = find(e, offsets[e]);
  Sum values[UNIT];
  if constexpr (QUANTIZED) {
    Bits<1> bytes[UNIT];
#pragma unroll
    for (int e = 0; e < UNIT; ++e) bytes[e] = load_if<1>(live[e], advance(s.w, offsets[e]));
#pragma unroll
    for (int e = 0; e < UNIT; ++e) {
      const int weight = live[e] ? centred_weight(s, bytes[e].word[0], i64(tile.group) * COUT + c.channel) : 0;
      values[e] = W_ZERO_POINT ? (weight + at.part + 256 * kWeightParts) / kWeightParts - 256 : weight;
    }
  } else if (SIZE == 2 && s.type == kFloat32) {
    load_unit<kFloat32>(values, s, live, offsets);
  } else {
    load_unit<TYPE>(values, s, live, offsets);
  }
  const Bits<16> bits = operand_bits(values, s, which * TILE_COLUMNS + at.panel * PANEL + column);
  store_if(true, to, mark_holes(bits, [&](int e) { return live[e]; }));
}

KERNEL __launch_bounds__(kGatedThreads) ENTRY(pack)(const __grid_constant__ PackArguments a) {
  unless_unchanged(a.source.gate, [&] {
#pragma unroll 1
    for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < a.threads; i += gridDim.x * blockDim.x) pack_unit(a, i);
  });
}

#ifdef SCALES_WEIGHTS
// Runs ahead of `pack` in fp8. A block finds the largest of each column's weights, which it reads in the caller's
// order, and 16 bytes at a time if it can.
KERNEL __launch_bounds__(kGatedThreads) ENTRY(measure)(const __grid_constant__ PackArguments a) {
  constexpr u32 TAPS = KERNEL_Z * KERNEL_Y * KERNEL_X;
  const WeightSource& s = a.source;
  __shared__ u32 of_warp[kGatedThreads / 32];
  unless_unchanged(s.gate, [&] {
    for (u32 column = blockIdx.x; column < ALL_COLUMNS; column += gridDim.x) {
      u32 largest = 0;
#pragma unroll 4
      for (u32 i = threadIdx.x * 8; a.dense_filters && i < CIN * TAPS; i += blockDim.x * 8) {
        const Bits<16> run = load_if<16>(true, advance(s.w, channel_of_column(column) * s.out_stride + i));
#pragma unroll
        for (int e = 0; e < 8; ++e) largest = max(largest, magnitude_bits(widen<TYPE>(run, e)));
      }
#pragma unroll 8
      for (u32 i = threadIdx.x; !a.dense_filters && i < CIN * TAPS; i += blockDim.x) {
        const u32 in = a.order >= kInputs ? i % CIN : i / TAPS, tap = a.order >= kInputs ? i / CIN : i % TAPS;
        const i64 at = channel_of_column(column) * s.out_stride + in * s.in_stride +
                       tap / (KERNEL_Y * KERNEL_X) * s.stride[0] + tap / KERNEL_X % KERNEL_Y * s.stride[1] +
                       tap % KERNEL_X * s.stride[2];
        largest = max(largest, magnitude_bits(load_any(TYPE, s.w, at)));
      }
      for (int other = 16; other > 0; other /= 2) largest = max(largest, __shfl_xor_sync(~0u, largest, other));
      if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = largest;
      __syncthreads();
      for (u32 warp = 0; warp < blockDim.x / 32; ++warp) largest = max(largest, of_warp[warp]);
      if (threadIdx.x == 0) largest_weight(s, column) = largest;
      __syncthreads();
    }
  });
}
#endif

#if X_ZERO_POINT
// Starts a column from its int32 bias, less x's zero point times its packed weights, which a warp sums.
DEV void start_column(const PackArguments& a, u32 index) {
  constexpr u32 UNITS = CHUNKS * ROW_UNITS;
  const u32 column = index % TILE_COLUMNS;
  const ColumnTile tile = column_tile(index / TILE_COLUMNS, a.table.classes);
  const u32 first = a.table.first[tile.tile_class], count = a.table.first[tile.tile_class + 1] - first;
  u32 sum = 0;
  for (u32 i = threadIdx.x % 32; i < count * UNITS; i += 32) {
    const Bits<16> bits = load_if<16>(slot_at(a.table, first + i / UNITS).panel == column / PANEL,
                                      a.source.packed + tile.weights + (i64(i) * PANEL + column % PANEL) * 16);
    for (const u32 word : bits.word) {
      // NVRTC 12.0 declares __dp4a, but does not define it.
      if constexpr (W_OPERAND == kInt8) asm("dp4a.s32.s32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(word));
      if constexpr (W_OPERAND != kInt8) asm("dp4a.u32.u32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(word));
    }
  }
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  if (threadIdx.x % 32 > 0) return;
  reinterpret_cast<u32*>(a.source.packed + WEIGHT_BYTES)[kStarts * ALL_COLUMNS + index] =
      (FLOAT_BIAS ? 0 : bias_bits(a.source, channel_of_column(index))) - sum * a.source.x_zero_point;
}

KERNEL __launch_bounds__(kGatedThreads) ENTRY(finish)(const __grid_constant__ PackArguments a) {
  const u32 warps = blockDim.x / 32;
  unless_unchanged(a.source.gate, [&] {
    for (u32 i = blockIdx.x * warps + threadIdx.x / 32; i < ALL_COLUMNS; i += gridDim.x * warps) start_column(a, i);
  });
}
#endif

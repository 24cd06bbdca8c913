// The weight gradient on Hopper's tensor cores, for 16-bit channels-last tensors. float32 comes as two such
// tensors, and takes TERMS = 3 products for each tile: all but that of the two low halves.
//
// The product's rows are x's channels at each tap, its columns y's channels, and its depth the pixels. TMA loads a tile
// of y and the same tile of x with its halo, and wgmma reads both transposed. An atom is X_ROW bytes of channels at one
// tap: the same box behind a shifted descriptor. One, two or four evenly spaced atoms make a block of 64 rows.
//
// A thread block keeps one class of CONSUMERS x BLOCKS blocks by COLUMNS columns in its registers, and goes through
// every `splits`-th tile. Narrow groups are bundled, and only the products within a group are stored.
#include "cuda/device/hopper.cuh"
#include "cuda/gradient/gradient_sum.cuh"

constexpr int THREADS = (CONSUMERS + 1) * 128, SUMS = COLUMNS / 2;
constexpr int ATOM = X_ROW / 2, ATOMS = 64 / ATOM, Y_CHUNK = Y_ROW / 2, Y_CHUNKS = COLUMNS / Y_CHUNK;
constexpr int LAUNCH_REGISTERS = 65536 / THREADS / 8 * 8, PRODUCER_REGISTERS = 32;
constexpr int CONSUMER_REGISTERS = (LAUNCH_REGISTERS * (CONSUMERS + 1) - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;
constexpr bool SHIFTS_REGISTERS = CONSUMERS > 1 && BLOCKS* SUMS + 48 > LAUNCH_REGISTERS;

// The low halves follow.
struct Maps {
  TensorMap x[2], y[2];
};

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

// One thread.
DEV void produce(const HaloGradientArguments& a, const Maps& maps, Ring ring) {
  const Part part = part_of(a);
  const int first = a.first_box[part.row_class], end = a.first_box[part.row_class + 1];
  const int x_channel = part.first_group * a.group_in.value + part.first_channel,
            y_channel = part.first_group * a.group_out + part.first_column;
  const auto load = [&](u32 to, const TensorMap* map, int channel, int n, int z, int y, int x) {
    const bool inner = a.images_inner;
    tma_load(to, map, ring.full(), channel, inner ? n : x, inner ? x : y, inner ? y : z, inner ? z : n);
  };
  for (u32 tile = part.split, term = 0; tile < a.tile_count;
       term = (term + 1) % TERMS, tile += term == 0 ? a.splits : 0) {
    const TensorMap *x_map = maps.x + (term == 1), *y_map = maps.y + (term == 2);
    const Point at = unflatten(tile, a.tiles);
    const Point p = {at.n * a.tile[0], at.z * a.tile[1], at.y * a.tile[2], at.x * a.tile[3]};
    ring.wait_empty();
    barrier_expect(ring.full(), (end - first) * a.box_bytes + Y_CHUNKS * a.y_bytes);
#pragma unroll 1
    for (int i = first; i < end; ++i) {
      const Box& box = a.boxes[i];
      load(ring.data() + (i - first) * a.box_pitch, x_map, x_channel + box.channel, p.n,
           p.z * a.step[0] + box.origin[0] - a.pad[0], p.y * a.step[1] + box.origin[1] - a.pad[1],
           p.x * a.step[2] + box.origin[2] - a.pad[2]);
    }
#pragma unroll 1
    for (int i = 0; i < Y_CHUNKS; ++i)
      load(ring.data() + a.y_start + i * a.y_bytes, y_map, y_channel + i * Y_CHUNK, p.n, p.z, p.y, p.x);
    ring.next();
  }
}

// Takes two steps of 16 pixels at a time. A stage is released when the next one's first products are under way.
DEV void multiply(const HaloGradientArguments& a, Ring& ring, int first_block, int tiles, float (&sums)[BLOCKS][SUMS]) {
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
}

template <int MODE>
DEV void store_block(const HaloGradientArguments& a, const Part& part, int block, const float (&sums)[SUMS]) {
  const Destination& to = a.to;
  const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4, atom = a.atoms[block * ATOMS + row / ATOM];
  const Point tap = unflatten(atom % (1 << kAtomTapBits), a.kernel);
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    u32 group = part.first_channel + (atom >> kAtomTapBits) * ATOM + row % ATOM + 8 * h;
    const int in = peel(group, a.group_in), out = part.first_column + threadIdx.x % 4 * 2 - group * a.group_out;
    const bool real = atom != kNoAtom && group < a.bundle_groups && part.first_group + group < a.groups;
    const u32 columns = real ? a.group_out : 0;
    i64 at = part.split * to.split + (part.first_group + group) * to.group + in * to.in + out * to.out +
             tap_offset(to, tap.z, tap.y, tap.x);
#pragma unroll
    for (int j = 0; j < COLUMNS / 8; ++j, at += 8 * to.out) {
#pragma unroll
      for (int e = 0; e < 2; ++e)
        put<MODE>(u32(out + 8 * j + e) < columns, to, at + e * to.out, sums[4 * j + 2 * h + e]);
    }
  }
}

// Tensor cores truncate as they add, so the sums start afresh after `round_tiles` tiles.
DEV void consume(const HaloGradientArguments& a, Ring ring, int consumer) {
  const Part part = part_of(a);
  const int first_block = (part.row_class * CONSUMERS + consumer) * BLOCKS;
  int left = (a.tile_count - part.split + a.splits - 1) / a.splits;
  bool add = a.to.add;
  do {
    float sums[BLOCKS][SUMS] = {};
    static_for<BLOCKS>([&](auto b) { pin(sums[b.value]); });
    multiply(a, ring, first_block, least(left, a.round_tiles) * TERMS, sums);
    static_for<BLOCKS>([&](auto b) { pin(sums[b.value]); });
    with_mode(a.to, add, [&](auto mode) {
      static_for<BLOCKS>(
          [&](auto b) { store_block<decltype(mode)::value>(a, part, first_block + b.value, sums[b.value]); });
    });
    add = true;
  } while ((left -= a.round_tiles) > 0);
}

KERNEL __launch_bounds__(THREADS, 1)
    ENTRY(run)(const __grid_constant__ Maps maps, const __grid_constant__ HaloGradientArguments a) {
  extern __shared__ __align__(1024) char memory[];
  const Ring ring = {shared_address(memory), shared_address(memory) + kBarrierBytes, u32(a.stage_bytes), u32(a.stages)};
  // The shuffle tells the compiler that `warp` is uniform, which keeps descriptors in uniform registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x < kMaxStages) {
    barrier_init(ring.full() + threadIdx.x * 16, 1);
    barrier_init(ring.empty() + threadIdx.x * 16, CONSUMERS * 4);
    fence_async();
  }
  if (threadIdx.x == 32) prefetch_map(maps.x), prefetch_map(maps.y);
  __syncthreads();
  follow_previous_kernel();

  if (warp >= CONSUMERS * 4) {
    if constexpr (SHIFTS_REGISTERS) set_registers<PRODUCER_REGISTERS, LAUNCH_REGISTERS>();
    if (warp == CONSUMERS * 4 && elect()) produce(a, maps, ring);
  } else {
    if constexpr (SHIFTS_REGISTERS) set_registers<CONSUMER_REGISTERS, LAUNCH_REGISTERS>();
    consume(a, ring, warp / 4);
  }
}

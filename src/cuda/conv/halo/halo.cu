// Persistent, warp-specialised convolution on tensor cores: by TMA and wgmma on Hopper, and else by cp.async and
// mma.sync.
//
// A stage of the input ring is a box of pixels with its halo, for one chunk of channels. Every tap that falls in the
// box is the same stage behind a shifted descriptor, so the input is loaded once. Taps of another stride residue, or
// too far apart for one box, get windows of their own; with one tap to a window this is a plain implicit GEMM.
//
// Resident weights: the block keeps one column tile's weights, and CONSUMERS warpgroups take whole items in turn, so
// one stores while the next multiplies. STREAM: weights pass through a second ring, and the warpgroups share each item,
// so that a block of weights serves as many pixels as the registers hold.
//
// A warpgroup holds BLOCKS blocks of 64 rows. The shapes of tile and box are arguments, so they need no new kernel.
// With SPLIT, items cover part of the reduction, and `reduce` adds the parts in a fixed order.
//
// The host names two types and their sources: the LOADER of halo_work.cuh, and the PRODUCT of products/wgmma.cuh.
#include "cuda/conv/halo/loaders/weights.cuh"
#include "cuda/device/mend.cuh"
#include "cuda/device/pack.cuh"
#include LOADER_SOURCE
#include PRODUCT_SOURCE

using Loader = LOADER;
using Product = PRODUCT;

// The block starts with the register file shared evenly. On Hopper, producers then hand what they do not need to
// consumers.
constexpr int CONSUMER_REGISTERS =
    (LAUNCH_REGISTERS * (THREADS / 128) - Loader::REGISTERS * PRODUCERS) / CONSUMERS / 8 * 8;

// The place in the tile of the thread's row h of a block, as 8, 6, 8 and 10 bits; all ones for a row in the halo.
DEV u32 place_of(const HaloArguments& a, int block, int h) {
  const Point p =
      row_in_box(a, a.block_row[block] + (threadIdx.x / 32 % 4 * 2 + h) * a.octet_pitch + threadIdx.x % 32 / 4);
  return p.n < a.tile[0] && p.z < a.tile[1] && p.y < a.tile[2] && p.x < a.tile[3]
             ? p.n << 24 | p.z << 18 | p.y << 10 | p.x
             : ~0u;
}

DEV Point position_of(const Item& item, u32 place) {
  const Point& c = item.corner;
  return {place == ~0u ? -1 : c.n + int(place >> 24), c.z + int(place >> 18 & 63), c.y + int(place >> 10 & 255),
          c.x + int(place & 1023)};
}

template <int WIDTH = TILE_COLUMNS>
DEV Fragment<WIDTH> fragment_of(const HaloArguments& a, const Item& item, const u32 (&places)[2], u32 offset = 0) {
  return {a.tensors,
          item.columns.group,
          item.columns.tile * TILE_COLUMNS + offset,
          {position_of(item, places[0]), position_of(item, places[1])}};
}

// Computes the warp's rows of a block again, for WIDTH columns from `offset`.
template <int WIDTH>
DEV void mend_block(const HaloArguments& a, const Item& item, const char* weights, int block, u32 offset) {
  const Point positions[2] = {position_of(item, place_of(a, block, 0)), position_of(item, place_of(a, block, 1))};
  mend<WIDTH>(a.tensors, item.columns, weights, offset, positions,
              [&](int panel, auto visit) { for_each_tap(a, item, panel, visit); });
}

struct alignas(16) Four {
  Sum x, y, z, w;
};

// Partial sums: [item][block][4 registers][thread].
DEV Four* partial_sums(const HaloArguments& a, u32 index, int block) {
  return reinterpret_cast<Four*>(a.partial_sums) + (i64(index) * CONSUMERS * BLOCKS + block) * (SUMS / 4 * 128) +
         threadIdx.x % 128;
}

DEV void consume(const HaloArguments& a, Shared shared, int consumer) {
  const int first_block = STREAM ? consumer * BLOCKS : 0;
  u32 places[BLOCKS][2], block_units[BLOCKS];
#pragma unroll
  for (int b = 0; b < BLOCKS; ++b) {
    places[b][0] = place_of(a, first_block + b, 0);
    places[b][1] = place_of(a, first_block + b, 1);
    block_units[b] = a.block_row[first_block + b] * PLANE_UNITS;
  }
  follow_previous_kernel();

  for (u32 round = 0;; ++round) {
    const u32 mine = STREAM ? round : round * CONSUMERS + consumer, index = blockIdx.x + mine * gridDim.x;
    if (index >= a.items) break;
    const Item item = locate(a, index);
    Sum sums[BLOCKS][SUMS];
    static_for<BLOCKS>([&](auto b) { fragment_of(a, item, places[b.value]).begin(sums[b.value], item.split == 0); });
    static_for<BLOCKS>([&](auto b) { Product::hold(sums[b.value]); });

    if constexpr (!STREAM) {
      u32 lap = mine * stages_of(a, item);
      shared.input.stage = peel(lap, a.stages);
      shared.input.parity = lap & 1;
      if (round == 0) shared.weights.wait_full();
      // Turns also keep a warpgroup from running two laps of the ring ahead, which a parity cannot tell from none.
      barrier_wait(shared.turns + 8 * consumer, (round & 1) ^ (consumer == 0));
    }
    Product::multiply(a, item, shared, block_units, shared.turns + 8 * ((consumer + 1) % CONSUMERS), sums);

    u32 spoilt = 0;
    static_for<BLOCKS>([&](auto b) {
      Sum(&part)[SUMS] = sums[b.value];
      Product::hold(part);
      if constexpr (SPLIT) {
        Four* to = partial_sums(a, index, first_block + b.value);
#pragma unroll
        for (int i = 0; i < SUMS; i += 4) to[i * 32] = {part[i], part[i + 1], part[i + 2], part[i + 3]};
      } else if (is_spoilt(part, places[b.value][0] != ~0u, places[b.value][1] != ~0u)) {
        spoilt |= 1 << b.value;
      } else {
        fragment_of(a, item, places[b.value]).store(part);
      }
    });
    // Only now, when the sums have left their registers.
    constexpr int MENDED = ACROSS ? TILE_COLUMNS : gcd(PANEL, 64);
    const char* weights = STREAM ? a.tensors.packed + item.columns.weights
                                 : static_cast<const char*>(__cvta_shared_to_generic(shared.weights.start));
#pragma unroll 1
    for (; spoilt != 0; spoilt &= spoilt - 1) {
#pragma unroll 1
      for (int offset = 0; offset < TILE_COLUMNS; offset += MENDED)
        mend_block<MENDED>(a, item, weights, first_block + __ffs(spoilt) - 1, offset);
    }
  }
}

KERNEL __launch_bounds__(THREADS, 1)
    ENTRY(run)(const __grid_constant__ Maps maps, const __grid_constant__ HaloArguments a) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared(a, shared_address(memory), Loader::RAW_STAGES);
  // The shuffle tells the compiler that `warp` is uniform, which keeps descriptors in uniform registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

  if (threadIdx.x < kMaxStages) {
    constexpr int READERS = STREAM ? CONSUMERS * 4 : 4;
    Loader::init(shared);
    barrier_init(shared.input.full() + threadIdx.x * 16, Loader::FILLERS);
    barrier_init(shared.input.empty() + threadIdx.x * 16, READERS);
    barrier_init(shared.weights.full() + threadIdx.x * 16, WEIGHT_FILLERS);
    barrier_init(shared.weights.empty() + threadIdx.x * 16, READERS);
    barrier_init(shared.turns + threadIdx.x * 8, 4);
    fence_async();
  }
  __syncthreads();

  if (warp >= CONSUMERS * 4) {
    set_registers<Loader::REGISTERS, LAUNCH_REGISTERS>();
    const int producer = warp - CONSUMERS * 4;
#if WGMMA
    if (Loader::READS_MAP && producer == 0) prefetch_map(&maps.x);
    if (reads_given_weights(a.tensors) && producer == PRODUCER_WARPS - 1) prefetch_map(&maps.weights);
#endif
    follow_previous_kernel();
    load_weights(a, maps, shared.weights, producer);
    Loader::produce(a, &maps.x, shared, producer);
#if !WGMMA
    finish_copies();
#endif
  } else {
    set_registers<CONSUMER_REGISTERS, LAUNCH_REGISTERS>();
    consume(a, shared, warp / 4);
  }
}

#if SPLIT
// A block adds up one slice of the columns of one block of rows.
KERNEL __launch_bounds__(128) ENTRY(reduce)(const __grid_constant__ HaloArguments a) {
  constexpr int SLICE = gcd(PANEL, most(32, 4 * RUN)), SLICES = TILE_COLUMNS / SLICE;
  const u32 slice = blockIdx.y % SLICES, block = blockIdx.y / SLICES;
  const u32 first = blockIdx.x * a.splits.value;
  const Item item = locate(a, first);
  const u32 places[2] = {place_of(a, block, 0), place_of(a, block, 1)};
  Sum sums[SLICE / 2] = {};
  follow_previous_kernel();
#pragma unroll 4
  for (u32 split = 0; split < a.splits.value; ++split) {
    const Four* from = partial_sums(a, first + split, block) + slice * (SLICE / 8 * 128);
#pragma unroll
    for (int i = 0; i < SLICE / 2; i += 4) {
      const Four part = from[i * 32];
      sums[i] += part.x, sums[i + 1] += part.y, sums[i + 2] += part.z, sums[i + 3] += part.w;
    }
  }
  if (is_spoilt(sums, places[0] != ~0u, places[1] != ~0u))
    return mend_block<SLICE>(a, item, a.tensors.packed + item.columns.weights, block, slice * SLICE);
  fragment_of<SLICE>(a, item, places, slice * SLICE).store(sums);
}
#endif

// The weight gradient on tensor cores, for channels-last tensors.
//
// The product's rows are x's channels at each tap, its columns y's channels, and its depth the pixels. A stage holds a
// tile of y and the same tile of x with its halo, and the product reads both transposed. An atom is X_ROW bytes of
// channels at one tap: the same box behind a shifted descriptor. One, two or four evenly spaced atoms make a block of
// 64 rows.
//
// A thread block keeps one class of CONSUMERS x BLOCKS blocks by COLUMNS columns in its registers, and goes through
// every `splits`-th tile. Narrow groups are bundled, and only the products within a group are stored.
//
// What differs between chips is `produce` and `multiply`. TURNS is tf32 by wgmma.
#include "cuda/gradient/halo/gradient_work.cuh"
#if TURNS
#include "cuda/gradient/halo/gradient_wgmma_floats.cuh"
#elif WGMMA
#include "cuda/gradient/halo/gradient_wgmma.cuh"
#else
#include "cuda/gradient/halo/gradient_mma.cuh"
#endif

constexpr bool SHIFTS_REGISTERS = CONSUMERS > 1 && (TURNS || BLOCKS * SUMS + 48 > LAUNCH_REGISTERS);

template <int MODE>
DEV void store_block(const HaloGradientArguments& a, const Part& part, int block, const float (&sums)[SUMS]) {
  const Destination& to = a.to;
  const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4, atom = a.atoms[block * ATOMS + row / ATOM];
  const Point tap = unflatten(atom % (1 << kAtomTapBits), a.kernel);
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    u32 group = part.first_channel + (atom >> kAtomTapBits) * ATOM + row % ATOM + 8 * h;
    const int in = peel(group, a.group_in), out = part.first_column + channel_of_column(threadIdx.x % 4 * 2) - group * a.group_out;
    const bool real = atom != kNoAtom && group < a.bundle_groups && part.first_group + group < a.groups;
    const u32 columns = real ? a.group_out : 0;
    i64 at = part.split * to.split + (part.first_group + group) * to.group + in * to.in + out * to.out +
             tap_offset(to, tap.z, tap.y, tap.x);
#pragma unroll
    for (int j = 0; j < COLUMNS; j += 8) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        put<MODE>(u32(out + channel_of_column(j + e)) < columns, to, at + channel_of_column(e) * to.out, sums[j / 2 + 2 * h + e]);
      }
      at += (channel_of_column(j + 8) - channel_of_column(j)) * to.out;
    }
  }
}

// Tensor cores truncate as they add, so the sums start afresh after `round_tiles` tiles.
DEV void consume(const HaloGradientArguments& a, Rings rings, int consumer) {
  const Part part = part_of(a);
  const int first_block = (part.row_class * CONSUMERS + consumer) * BLOCKS;
  int left = (a.tile_count - part.split + a.splits - 1) / a.splits;
  bool add = a.to.add;
  do {
    float sums[BLOCKS][SUMS] = {};
    multiply(a, rings, first_block, least(left, a.round_tiles), sums);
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
  const Rings rings(a, shared_address(memory));
  // The shuffle tells the compiler that `warp` is uniform, which keeps descriptors in uniform registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x < kMaxStages) {
    barrier_init(rings.tiles.full() + threadIdx.x * 16, FILLERS);
    barrier_init(rings.tiles.empty() + threadIdx.x * 16, CONSUMERS * 4);
    if constexpr (TURNS) {
      barrier_init(rings.turned.full() + threadIdx.x * 16, TURNERS);
      barrier_init(rings.turned.empty() + threadIdx.x * 16, CONSUMERS * 4);
    }
    fence_async();
  }
#if WGMMA
  if (threadIdx.x == 32) prefetch_map(&maps.x), prefetch_map(&maps.y);
#endif
  __syncthreads();
  follow_previous_kernel();

  if (warp >= CONSUMERS * 4) {
    if constexpr (SHIFTS_REGISTERS) set_registers<PRODUCER_REGISTERS, LAUNCH_REGISTERS>();
    produce(a, maps, rings, warp - CONSUMERS * 4);
  } else {
    if constexpr (SHIFTS_REGISTERS) set_registers<CONSUMER_REGISTERS, LAUNCH_REGISTERS>();
    consume(a, rings, warp / 4);
  }
}

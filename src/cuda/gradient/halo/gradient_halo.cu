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
#include "cuda/device/warp.cuh"
#include "cuda/gradient/halo/gradient_work.cuh"
#if TURNS
#include "cuda/gradient/halo/gradient_wgmma_floats.cuh"
#elif WGMMA
#include "cuda/gradient/halo/gradient_wgmma.cuh"
#else
#include "cuda/gradient/halo/gradient_mma.cuh"
#endif

constexpr bool SHIFTS_REGISTERS = CONSUMERS > 1 && (TURNS || BLOCKS * SUMS + 48 > LAUNCH_REGISTERS);

// Where the sums of a block's row go, from one of its columns on.
struct RowPlace {
  i64 at;
  int out;
  u32 columns;  // 0 if the row stands for no weight

  DEV RowPlace(const HaloGradientArguments& a, const Part& part, int block, int row, int column) {
    const Destination& to = a.to;
    const int first = threadIdx.x / 32 % 4 * 16, atom = a.atoms[block * ATOMS + first / ATOM];
    const Point tap = unflatten(atom % (1 << kAtomTapBits), a.kernel);
    u32 group = part.first_channel + (atom >> kAtomTapBits) * ATOM + first % ATOM + row;
    const int in = peel(group, a.group_in);
    out = part.first_column + column - group * a.group_out;
    columns = atom != kNoAtom && group < a.bundle_groups && part.first_group + group < a.groups ? a.group_out : 0;
    at = part.split * to.split + (part.first_group + group) * to.group + in * to.in + out * to.out +
         tap_offset(to, tap.z, tap.y, tap.x);
  }

  DEV bool has(int further) const { return u32(out + further) < columns; }
};

template <int MODE>
DEV void store_block(const HaloGradientArguments& a, const Part& part, int block, const float (&sums)[SUMS]) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    RowPlace row(a, part, block, threadIdx.x % 32 / 4 + 8 * h, channel_of_column(threadIdx.x % 4 * 2));
#pragma unroll
    for (int j = 0; j < COLUMNS; j += 8) {
#pragma unroll
      for (int e = 0; e < 2; ++e)
        put<MODE>(row.has(channel_of_column(j + e)), a.to, row.at + channel_of_column(e) * a.to.out,
                  sums[j / 2 + 2 * h + e]);
      row.at += (channel_of_column(j + 8) - channel_of_column(j)) * a.to.out;
    }
  }
}

// Turns 16-bit results, so that a quad writes a whole sector.
DEV void store_runs(const HaloGradientArguments& a, const Part& part, int block, const float (&sums)[SUMS]) {
  const bool odd = threadIdx.x % 2;
  RowPlace row(a, part, block, odd * 8 + threadIdx.x % 4 / 2 * 4, threadIdx.x % 32 / 4);
#pragma unroll
  for (int j = 0; j < COLUMNS; j += 8, row.at += 8 * a.to.out) {
    const u32 upper = transposed(narrow_pair<HALF, false>(sums[j / 2] + 0.0f, sums[j / 2 + 1] + 0.0f)),
              lower = transposed(narrow_pair<HALF, false>(sums[j / 2 + 2] + 0.0f, sums[j / 2 + 3] + 0.0f));
    const u32 theirs = __shfl_xor_sync(~0u, odd ? upper : lower, 1);
    store_if(row.has(j), advance<2>(a.to.data, row.at), Bits<8>{odd ? theirs : upper, odd ? lower : theirs});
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
    if (SIZE == 2 && a.stores_runs) {
      static_for<BLOCKS>([&](auto b) { store_runs(a, part, first_block + b.value, sums[b.value]); });
    } else {
      with_mode(a.to, add, [&](auto mode) {
        static_for<BLOCKS>(
            [&](auto b) { store_block<decltype(mode)::value>(a, part, first_block + b.value, sums[b.value]); });
      });
    }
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

// The weight gradient as an implicit GEMM, for any layout and any GPU: rows (tap, channel of x) by channels of y, over
// pixels. It multiplies by mma.sync, or on the CUDA cores if OPERAND is float32.
//
// The eight warps of a block are WARPS_M x WARPS_N x WARPS_K: on a small tile they share out the pixels too. Each holds
// WARP_ROWS x 32 sums. One stage is loaded into registers while the one before it is multiplied.
#include "cuda/device/totals.cuh"
#include "cuda/device/warp.cuh"
#include "cuda/gradient/gradient_gather.cuh"

constexpr int ROWS = KERNEL_Z * KERNEL_Y * KERNEL_X * CIN, TILE_ROWS = WARPS_M * WARP_ROWS, TILE_COLUMNS = WARPS_N * 32;
constexpr int M_TILES = WARP_ROWS / 16, WARP_DEPTH = DEPTH / WARPS_K;
using XLines = Lines<TILE_ROWS, ROWS, CIN, X_RUN, X_ALONG>;
using YLines = Lines<TILE_COLUMNS, COUT, COUT, Y_RUN, Y_ALONG>;
constexpr int STAGE_BYTES = XLines::BYTES + YLines::BYTES;
using Sums = float[M_TILES][4][4];
// The CUDA cores carry their sums into totals after this many stages.
constexpr int TOTALS = OPERAND == kFloat32 ? M_TILES * 16 : 0,
              RUNNING_STEPS = TOTALS > 0 ? most(RUNNING_TERMS / WARP_DEPTH, 1) : ROUND_STEPS;

// Where sums[m][n][2 * h + e] lies in the warp's tile. 32-bit operands are permuted so that a thread reads four at
// once.
DEV int row_in_warp(int m, int h) {
  const int g = threadIdx.x % 32 / 4;
  return SIZE == 2 ? m * 16 + h * 8 + g : m / 2 * 32 + g * 4 + m % 2 * 2 + h;
}
DEV int column_in_warp(int n, int e) {
  const int q = threadIdx.x % 4;
  return SIZE == 2 ? n * 8 + q * 2 + e : (q * 2 + e) * 4 + n;
}

// `x` and `y` point at the warp's part of its first line.
DEV void multiply(u32 x, u32 y, Sums& sums) {
  const int lane = threadIdx.x % 32, g = lane / 4, q = lane % 4;
  if constexpr (SIZE == 2) {
#pragma unroll
    for (int k = 0; k < WARP_DEPTH; k += 16) {
      u32 a[4], b[2][4];
#pragma unroll
      for (int n = 0; n < 2; ++n)
        load_matrices<true>(b[n], y + (k + lane % 16) * YLines::PITCH + n * 32 + lane / 16 * 16);
#pragma unroll
      for (int m = 0; m < M_TILES; ++m) {
        load_matrices<true>(a, x + (k + lane / 16 * 8 + lane % 8) * XLines::PITCH + m * 32 + lane / 8 % 2 * 16);
#pragma unroll
        for (int n = 0; n < 4; ++n)
          warp_multiply<OPERAND>(sums[m][n], a, {b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]});
      }
    }
  } else if constexpr (OPERAND == kTFloat32) {
#pragma unroll
    for (int k = 0; k < WARP_DEPTH; k += 8) {
      const auto both = [&](u32 at, int pitch, Bits<16>(&halves)[2]) {
        halves[0] = load_shared(at + (k + q) * pitch + g * 16),
        halves[1] = load_shared(at + (k + q + 4) * pitch + g * 16);
      };
      Bits<16> a[2], b[2];
      both(y, YLines::PITCH, b);
#pragma unroll
      for (int m = 0; m < M_TILES; ++m) {
        if (m % 2 == 0) both(x + m * 64, XLines::PITCH, a);
        const int r = m % 2 * 2;
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          warp_multiply<OPERAND>(sums[m][n], {a[0].word[r], a[0].word[r + 1], a[1].word[r], a[1].word[r + 1]},
                                 {b[0].word[n], b[1].word[n]});
        }
      }
    }
  } else {
#pragma unroll 8
    for (int k = 0; k < WARP_DEPTH; ++k) {
      const Bits<16> b[2] = {load_shared(y + k * YLines::PITCH + q * 32),
                             load_shared(y + k * YLines::PITCH + q * 32 + 16)};
#pragma unroll
      for (int m = 0; m < M_TILES; m += 2) {
        const Bits<16> a = load_shared(x + k * XLines::PITCH + m * 64 + g * 16);
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          const int r = i / 8, n = i / 2 % 4, e = i % 2;
          sums[m + r / 2][n][r % 2 * 2 + e] += widen<kFloat32>(a, r) * widen<kFloat32>(b[e], n);
        }
      }
    }
  }
}

// Leaves the total in the warps whose `share` is 0.
DEV void add_shares(u32 scratch, int share, Sums& sums) {
#pragma unroll
  for (int half = WARPS_K / 2; half > 0; half /= 2) {
    const u32 mine = scratch + threadIdx.x % (half * WARPS_M * WARPS_N * 32) * 16;
    constexpr int PITCH = kGradientThreads / 2 * 16;
    __syncthreads();
    if (share >= half && share < 2 * half) {
#pragma unroll
      for (int i = 0; i < M_TILES * 4; ++i) store_shared(mine + i * PITCH, narrow<kFloat32>(sums[i / 4][i % 4]));
    }
    __syncthreads();
    if (share >= half) continue;
#pragma unroll
    for (int i = 0; i < M_TILES * 4; ++i) {
      const Bits<16> other = load_shared(mine + i * PITCH);
#pragma unroll
      for (int e = 0; e < 4; ++e) sums[i / 4][i % 4][e] += widen<kFloat32>(other, e);
    }
  }
}

template <int MODE>
DEV void store_sums(const Destination& to, i64 start, u32 first_row, u32 first_column, const Sums& sums) {
  // Or the compiler would work out the addresses ahead of the loop over pixels, and keep them in registers.
  asm volatile("" : "+r"(first_row), "+r"(first_column), "+l"(start));
#pragma unroll
  for (int i = 0; i < M_TILES * 2; ++i) {
    const u32 row = first_row + row_in_warp(i / 2, i % 2);
    const Row r = row_of<CIN>(row);
    const i64 at = start + r.channel * to.in + tap_offset(to, r.z, r.y, r.x);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const u32 column = first_column + column_in_warp(j / 2, j % 2);
      put<MODE>(row < ROWS && column < COUT, to, at + column * to.out, sums[i / 2][j / 2][i % 2 * 2 + j % 2]);
    }
  }
}

KERNEL __launch_bounds__(kGradientThreads, RESIDENT) ENTRY(run)(const __grid_constant__ GatheredGradientArguments a) {
  // [2 x the pixels of x and of y][2 stages]
  extern __shared__ __align__(16) char memory[];
  Pixel* const pixels = reinterpret_cast<Pixel*>(memory);
  const u32 stages = shared_address(pixels + 4 * DEPTH);
  u32 split = blockIdx.x;
  const u32 first_row = peel(split, a.row_tiles) * TILE_ROWS, first_column = peel(split, a.column_tiles) * TILE_COLUMNS;
  const int group = peel(split, a.groups), warp = threadIdx.x / 32, share = warp / (WARPS_M * WARPS_N);
  const int warp_row = warp % WARPS_M * WARP_ROWS, warp_column = warp / WARPS_M % WARPS_N * 32;
  XLines x(first_row, a.tensors.x_strides);
  YLines y(first_column, a.tensors.y_strides);
  const auto describe = [&](u32 step) {
    Pixel* mine = pixels + step % 2 * 2 * DEPTH + threadIdx.x;
    if (threadIdx.x < DEPTH)
      describe_pixel(a, (split + step * a.splits) * DEPTH + threadIdx.x, group, mine[0], mine[DEPTH]);
  };
  const auto load = [&](u32 step) {
    x.load(pixels + step % 2 * 2 * DEPTH), y.load(pixels + (step % 2 * 2 + 1) * DEPTH);
  };
  const int steps = (u32(a.pixels + DEPTH - 1) / DEPTH - split + a.splits - 1) / a.splits;
  follow_previous_kernel();

  // Tensor cores truncate as they add, so the sums start afresh after ROUND_STEPS stages.
  for (int first = 0; first < steps; first += ROUND_STEPS) {
    const int end = least(first + ROUND_STEPS, steps);
    Sums sums = {};
    Sums totals = {};  // in registers, which the planner allows for
    describe(first);
    __syncthreads();
    load(first);
    describe(first + 1);
#pragma unroll 1
    for (int step = first; step < end;) {
      if (step > first) {
#pragma unroll
        for (int i = 0; i < TOTALS; ++i) carry(totals[i / 16][i / 4 % 4][i % 4], sums[i / 16][i / 4 % 4][i % 4]);
      }
#pragma unroll 1
      for (const int pause = least(step + RUNNING_STEPS, end); step < pause; ++step) {
        const u32 stage = stages + step % 2 * STAGE_BYTES;
        x.store(stage), y.store(stage + XLines::BYTES);
        __syncthreads();
        if (step + 1 < end) load(step + 1);
        describe(step + 2);
        if (first_row + warp_row >= ROWS || first_column + warp_column >= COUT) continue;
        multiply(stage + share * WARP_DEPTH * XLines::PITCH + warp_row * SIZE,
                 stage + XLines::BYTES + share * WARP_DEPTH * YLines::PITCH + warp_column * SIZE, sums);
      }
    }
#pragma unroll
    for (int i = 0; i < TOTALS; ++i) sums[i / 16][i / 4 % 4][i % 4] += totals[i / 16][i / 4 % 4][i % 4];
    add_shares(stages, share, sums);
    if (share > 0) continue;
    with_mode(a.to, first > 0, [&](auto mode) {
      store_sums<mode.value>(a.to, split * a.to.split + group * a.to.group, first_row + warp_row,
                             first_column + warp_column, sums);
    });
  }
}

// The loader of halo.cu for an input that cannot be copied as it lies. A first kernel transforms it into dense
// channels-last rows of the operand type, with each group padded to whole chunks. A warp takes 32 pixels of one chunk,
// and turns them in shared memory so that both sides coalesce.
#pragma once

#if WGMMA
#include "cuda/conv/halo/loaders/tma.cuh"
#else
#include "cuda/conv/halo/loaders/copied.cuh"
#endif

using RelaidLoader = BoxLoader<0, false>;

KERNEL __launch_bounds__(128) ENTRY(relayout)(const __grid_constant__ RelayoutArguments a) {
  constexpr int PITCH = ROW_BYTES + 16, ROW_CHUNKS = GROUPS * CHUNKS, STEP = 32 / ROW_UNITS;
  __shared__ __align__(16) char turned[4][32 * PITCH];
  const u32 lane = threadIdx.x % 32, task = blockIdx.x * 4 + threadIdx.x / 32;
  const u32 first = task / ROW_CHUNKS * 32, chunk = task % ROW_CHUNKS, mine = shared_address(turned[threadIdx.x / 32]);
  const int group = chunk / CHUNKS, channel = chunk % CHUNKS * CHUNK, unit = lane % ROW_UNITS;
  follow_previous_kernel();

  Bits<16> units[ROW_UNITS];
  if constexpr (ALONG_ROWS) {
    Piece<ROW_UNITS> piece;
    piece.load(a.tensors, unflatten(first + lane, a.extents), group, channel);
#pragma unroll
    for (int u = 0; u < ROW_UNITS; ++u) store_shared(mine + lane * PITCH + u * 16, piece.unit(a.tensors, u));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < ROW_UNITS; ++i)
      units[i] = load_shared(mine + (i * STEP + lane / ROW_UNITS) * PITCH + unit * 16);
  } else {
    Piece<1> pieces[ROW_UNITS];
#pragma unroll
    for (int i = 0; i < ROW_UNITS; ++i) {
      pieces[i].load(a.tensors, unflatten(first + i * STEP + lane / ROW_UNITS, a.extents), group,
                     channel + unit * UNIT);
    }
#pragma unroll
    for (int i = 0; i < ROW_UNITS; ++i) units[i] = pieces[i].unit(a.tensors, 0);
  }
#pragma unroll
  for (int i = 0; i < ROW_UNITS; ++i) {
    const u32 pixel = first + i * STEP + lane / ROW_UNITS;
    store_if(pixel < a.pixels, advance<16>(a.copy, (i64(pixel) * ROW_CHUNKS + chunk) * ROW_UNITS + unit), units[i]);
  }
}

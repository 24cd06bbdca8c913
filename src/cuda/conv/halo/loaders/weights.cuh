// The weights' way into the shared memory of halo.cu: by one thread's bulk copies on Hopper, and else by cp.async.
//
// On Hopper, weights that serve one call may come straight from the caller's tensor. A block is then [column][depth].
#pragma once

#include "cuda/conv/halo/halo_work.cuh"

// Without bulk copies, resident weights are shared out among all producer warps.
constexpr int WEIGHT_FILLERS = WGMMA ? 1 : STREAM ? 32 : PRODUCER_WARPS * 32;

#if WGMMA
DEV void load_given_block(const HaloArguments& a, const Maps& maps, u32 to, u32 barrier, int tile, int slot,
                          int chunk) {
  tma_load(to, &maps.weights, barrier, slot * a.given_tap_stride + chunk * CHUNK, 0, 0, 0,
           tile * (PANEL / most(4 * RUN, 8)));
}
#endif

DEV void load_resident_weights(const HaloArguments& a, const Maps& maps, const Ring& ring) {
  const ColumnTile columns = locate(a, blockIdx.x).columns;
  const u32 bytes = a.slot_count[columns.tile_class] * CHUNKS * BLOCK_BYTES;
  const char* from = a.tensors.packed + columns.weights;
#if WGMMA
  barrier_expect(ring.full(), bytes);
  if (reads_given_weights(a.tensors)) {
#pragma unroll 1
    for (u32 block = 0; block < bytes / BLOCK_BYTES; ++block)
      load_given_block(a, maps, ring.data() + block * BLOCK_BYTES, ring.full(), columns.tile, block / CHUNKS,
                       block % CHUNKS);
  } else if (bytes > 0) {
    bulk_load(ring.data(), from, bytes, ring.full());
  }
#else
#pragma unroll 1
  for (u32 at = (threadIdx.x / 32 - CONSUMERS * 4) * BLOCK_BYTES; at < bytes; at += PRODUCER_WARPS * BLOCK_BYTES)
    copy_bytes<BLOCK_BYTES, 32>(ring.data() + at, from + at, threadIdx.x % 32);
  barrier_arrive_after_copies(ring.full());
#endif
}

DEV void stream_weights(const HaloArguments& a, const Maps& maps, Ring ring) {
  for (u32 index = blockIdx.x; index < a.items; index += gridDim.x) {
    const Item item = locate(a, index);
    const char* weights = a.tensors.packed + item.columns.weights;
    for_each_stage(a, item, [&](const Window& window, const Point&, int chunk) {
#pragma unroll 1
      for (int step = window.bounds[0]; step < window.bounds[PANELS]; ++step) {
        const auto from = [&] { return weights + (i64(a.steps[step] >> 16) * CHUNKS + chunk) * BLOCK_BYTES; };
        ring.wait_empty();
#if WGMMA
        barrier_expect(ring.full(), BLOCK_BYTES);
        if (reads_given_weights(a.tensors)) {
          load_given_block(a, maps, ring.data(), ring.full(), item.columns.tile, a.steps[step] >> 16, chunk);
        } else {
          bulk_load(ring.data(), from(), BLOCK_BYTES, ring.full());
        }
#else
        copy_bytes<BLOCK_BYTES, 32>(ring.data(), from(), threadIdx.x % 32);
        barrier_arrive_after_copies(ring.full());
#endif
        ring.next();
      }
    });
  }
}

// Is run by every producer warp.
DEV void load_weights(const HaloArguments& a, const Maps& maps, const Ring& ring, int warp) {
#if WGMMA
  const bool mine = warp == PRODUCER_WARPS - 1 && elect();
#else
  const bool mine = !STREAM || warp == PRODUCER_WARPS - 1;
#endif
  if (mine) STREAM ? stream_weights(a, maps, ring) : load_resident_weights(a, maps, ring);
  __syncwarp();
}

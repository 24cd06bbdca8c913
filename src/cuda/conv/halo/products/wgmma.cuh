// The product of halo.cu on Hopper.
//
// A product is a type that adds an item's stages to a warpgroup's sums, in the fragments of columns.cuh. It sees rings
// in shared memory and nothing of how they were filled. It has:
//   multiply(a, item, shared, block_units, next_turn, sums)
//                releases each stage that it has read and, with resident weights, arrives on `next_turn`. Block b's
//                first row lies block_units[b] of 16 bytes past a tap's, and its octets a.octet_pitch rows apart.
//   hold(sums)   stands between other code that uses the sums and `multiply`, on either side
#pragma once

#include "cuda/conv/halo/halo_work.cuh"

#if MIXED_SIGNS && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1204
// Compilers before 12.4 have no wgmma of a signed type by an unsigned one.
#include "cuda/conv/halo/products/mma.cuh"
using WgmmaProduct = MmaProduct;
#else
class WgmmaProduct {
 public:
  static DEV void multiply(const HaloArguments& a, const Item& item, Shared& shared, const u32 (&block_units)[BLOCKS],
                           u32 next_turn, Sum (&sums)[BLOCKS][SUMS]) {
    Ring &input = shared.input, &weights = shared.weights;
    // A stage is released one step late, when the products that read it are known to be done.
    u32 read_input = 0, read_weights = 0;
    const bool given = reads_given_weights(a.tensors);
    const Descriptor filters = given ? describe(0, ROW_BYTES, 8 * ROW_BYTES) : describe(0, 16, 128, PANEL * 16);
    const u32 filter_pitch = given ? 1 : PANEL;

    const auto release = [&] {
      if (STREAM && read_weights != 0) barrier_arrive(read_weights);
      if (read_input != 0) barrier_arrive(read_input);
      read_input = 0;
    };
    for_each_stage(a, item, [&](const Window& window, const Point&, int chunk) {
      const Descriptor pixels = LENGTHWISE ? describe(input.data(), 128, 8 * 128)
                                           : describe(input.data(), PLANE_BYTES, a.octet_pitch * PLANE_BYTES);
      input.wait_full();

#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
#pragma unroll 1
        for (int s = window.bounds[panel]; s < window.bounds[panel + 1]; ++s) {
          const u32 step = a.steps[s];
          const u32 block = shared.weights_of(step, chunk);
          const Descriptor tap = pixels + (step & 0xffff);
          const Descriptor filter = filters + (block & 0x3ffff) / 16;
          if (STREAM) weights.wait_full();
          add(a, sums, panel, block_units, tap, filter, filter_pitch);
          if (STREAM || read_input != 0) {
            wgmma_wait<1>();
            release();
          }
          if (STREAM) {
            read_weights = weights.empty();
            weights.next();
          }
        }
      }
      read_input = input.empty();
      input.next();
    });
    if (!STREAM) barrier_arrive(next_turn);
    wgmma_wait<0>();
    release();
  }

  static DEV void hold(Sum (&sums)[SUMS]) { pin(sums); }

 private:
  static DEV void add(const HaloArguments& a, Sum (&sums)[BLOCKS][SUMS], int panel, const u32 (&block_units)[BLOCKS],
                      Descriptor tap, Descriptor filter, u32 filter_pitch) {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < ROW_UNITS; k += 2) {
      const u32 depth = LENGTHWISE ? k * 64 : k / PLANE_UNITS * (plane_pitch(a) / 16) + k % PLANE_UNITS;
#pragma unroll
      for (int b = 0; b < BLOCKS; ++b)
        wgmma(sums[b] + panel * PANEL / 2, tap + (block_units[b] + depth), filter + k * filter_pitch);
    }
    wgmma_commit();
  }
};
#endif

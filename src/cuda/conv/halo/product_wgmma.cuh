// The product of halo.cu on Hopper.
//
// A product is a type that adds one tap of one stage to a warpgroup's sums, in the fragments of columns.cuh. It sees
// addresses in shared memory and nothing of how they were filled. It may run on after `add`, so its operands stay until
// `await` says that it is done; one that is done at once, as mma.sync is, leaves `await` and `hold` empty.
#pragma once

#include "cuda/conv/halo/halo_work.cuh"

class WgmmaProduct {
 public:
  DEV WgmmaProduct(const HaloArguments& a, u32 stage)
      : a(a), pixels(describe(stage, PLANE_BYTES, a.octet_pitch * PLANE_BYTES)) {}

  // The next tap starts `tap_units` of 16 bytes into the stage. Its block of weights need not have arrived.
  DEV void aim(u32 tap_units, u32 weights) {
    tap = pixels + tap_units, filter = describe(weights, 16, 128, PANEL * 16);
  }

  // Block b's first row lies block_units[b] past the tap's, and its octets a.octet_pitch rows apart.
  DEV void add(Sum (&sums)[BLOCKS][SUMS], int panel, const u32 (&block_units)[BLOCKS]) const {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < ROW_UNITS; k += 2) {
      const u32 depth = k / PLANE_UNITS * (plane_pitch(a) / 16) + k % PLANE_UNITS;
#pragma unroll
      for (int b = 0; b < BLOCKS; ++b)
        wgmma(sums[b] + panel * PANEL / 2, tap + (block_units[b] + depth), filter + k * PANEL);
    }
    wgmma_commit();
  }

  // Returns when all but the last PENDING calls of `add` are done.
  template <int PENDING>
  static DEV void await() {
    wgmma_wait<PENDING>();
  }

  // Stands between other code that uses the sums and the products, on either side.
  static DEV void hold(Sum (&sums)[SUMS]) { pin(sums); }

 private:
  const HaloArguments& a;
  Descriptor pixels, tap, filter;
};

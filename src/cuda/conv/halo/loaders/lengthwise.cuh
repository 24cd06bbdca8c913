// The loader of halo.cu for a channels-first input whose taps do not shift along x. TMA copies each block as
// [channel][64 pixels], and wgmma reads that transposed, so no thread touches the input.
#pragma once

#include "cuda/conv/halo/halo_work.cuh"

struct LengthwiseLoader {
  static constexpr int REGISTERS = 32, FILLERS = 1;
  static constexpr bool RAW_STAGES = false, READS_MAP = true;

  static DEV void init(const Shared&) {}

  static DEV void produce(const HaloArguments& a, const TensorMap* map, const Shared& shared, int warp) {
    if (warp != 0 || !elect()) return;
    Ring ring = shared.input;
    for (u32 index = blockIdx.x; index < a.items; index += gridDim.x) {
      const Item item = locate(a, index);
      for_each_stage(a, item, [&](const Window&, const Point& start, int chunk) {
        ring.wait_empty();
        barrier_expect(ring.full(), a.rows.value * ROW_BYTES);
#pragma unroll 1
        for (u32 row = 0; row < a.rows.value; row += 64) {
          const Point p = row_in_box(a, row);
          tma_load(ring.data() + row * ROW_BYTES, map, ring.full(), start.x + p.x,
                   (item.columns.group * CHUNKS + chunk) * CHUNK, start.y + p.y * IN_STEP_Y, start.z + p.z * IN_STEP_Z,
                   start.n + p.n);
        }
        ring.next();
      });
    }
  }
};

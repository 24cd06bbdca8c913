// The loader of halo.cu for any layout, channel count or conversion: producer warps read x through gather.cuh.
#pragma once

#include "cuda/conv/halo/halo_work.cuh"
#ifdef STRIP_RUN
#include "cuda/conv/halo/loaders/strips.cuh"
static_assert(X_RUN == 1 && CHUNKS == 1 && !MASKS);
template <int UNITS>
using Gathered = Strips<UNITS>;
#else
template <int UNITS>
using Gathered = Piece<UNITS>;
#endif

// A task is 32 lanes times BATCH pieces, all in flight at once. Tasks are dealt round the warps across stages, so that
// small stages are loaded several at a time.
DEV void gather_input(const HaloArguments& a, Ring ring, int warp) {
  constexpr int UNITS = ALONG_ROWS ? least(ROW_UNITS, 32 / UNIT) : 1, PIECES = ROW_UNITS / UNITS;
  constexpr int LIVE_REGISTERS =
      CHUNKS * PIECES == 1 ? least(Gathered<UNITS>::REGISTERS, DEPTH) : Gathered<UNITS>::REGISTERS;
  constexpr int BATCH = most(1, least(6, 32 / LIVE_REGISTERS));
  const int tasks = (a.rows.value * PIECES + 32 * BATCH - 1) / (32 * BATCH);
  int task = warp;
  for (u32 index = blockIdx.x; index < a.items; index += gridDim.x) {
    const Item item = locate(a, index);
    for_each_stage(a, item, [&](const Window&, const Point& start, int chunk) {
#pragma unroll 1
      for (; task < tasks; task += INPUT_WARPS) {
        Gathered<UNITS> pieces[BATCH];
        u32 at[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const u32 mine = (task * BATCH + i) * 32 + threadIdx.x % 32;
          u32 piece = mine, row = mine / PIECES;
          if constexpr (ALONG_ROWS && PIECES > 1) {
            row = peel(piece, a.rows);
          } else {
            piece = mine % PIECES;
          }
          const bool real = mine < a.rows.value * PIECES;
          const Point p = row_in_box(a, row);
          pieces[i].load(a.tensors,
                         {real ? start.n + p.n : -1, start.z + p.z * IN_STEP_Z, start.y + p.y * IN_STEP_Y,
                          start.x + p.x * IN_STEP_X},
                         item.columns.group, (CHUNKS == 1 ? 0 : chunk * CHUNK) + piece * UNITS * UNIT);
          at[i] = real ? ring.data() + row * ROW_BYTES + piece * UNITS * 16 : 0;
        }
        ring.wait_empty();
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
#pragma unroll
          for (int u = 0; u < UNITS; ++u) {
            if (at[i] != 0) store_shared(swizzled<ROW_BYTES>(at[i] + u * 16), pieces[i].unit(a.tensors, u));
          }
        }
      }
      task -= tasks;
      ring.wait_empty();
      fence_async();
      barrier_arrive_each(ring.full());
      ring.next();
    });
  }
}

struct GatheringLoader {
  static constexpr int REGISTERS = BLOCKS * SUMS > 64 ? 80 : 112, FILLERS = INPUT_WARPS * 32;
  static constexpr bool RAW_STAGES = false, READS_MAP = false;

  static DEV void init(const Shared&) {}
  static DEV void produce(const HaloArguments& a, const Map*, const Shared& shared, int warp) {
    if (warp < INPUT_WARPS) gather_input(a, shared.input, warp);
  }
};

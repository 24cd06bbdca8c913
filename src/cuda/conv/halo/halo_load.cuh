// The producers of halo.cu, which fill its two rings.
#pragma once

#include "cuda/conv/halo/halo_work.cuh"

// TMA neither pads with a zero point nor applies an input activation. For those, each stage lands on a barrier of the
// raw ring, and these warps mend it in place.
constexpr bool PATCH = !GATHER && !TURN && (X_ZERO_POINT || (INPUT_ACTIVATION != kNone && !RELAYOUT));
constexpr int PATCH_WARPS = X_ZERO_POINT || STREAM ? 2 : 3;

DEV u32 landing_barrier(const Shared& shared) {
  return PATCH ? shared.raw.barriers + shared.input.stage * 16 : shared.input.full();
}

DEV void load_plane(const HaloArguments& a, const TensorMap* map, u32 to, u32 barrier, Point p, u32 channel) {
  if constexpr (X_BLOCK > 0 && !RELAYOUT) {
    const int block = channel / most(X_BLOCK, 1);
    channel -= block * X_BLOCK;
    if (BLOCKS_REPLACE_Z) p.z = block;
    if (!BLOCKS_REPLACE_Z) p.n = p.n * a.blocks_between_images + block;
  }
  if (a.inner_images.value > 1) return tma_load(to, map, barrier, channel, p.n, p.x, p.y, p.z);
#pragma unroll 1
  for (int row = 0; row < a.copies * a.copy_rows; row += a.copy_rows)
    tma_load(to + row * PLANE_BYTES, map, barrier, channel, p.x + row * IN_STEP_X, p.y, p.z, p.n);
}

// One thread.
DEV void load_input_by_tma(const HaloArguments& a, const TensorMap* map, Shared shared) {
  Ring& ring = shared.input;
  for (u32 index = blockIdx.x; index < a.items; index += gridDim.x) {
    const Item item = locate(a, index);
    for_each_stage(a, item, [&](const Window&, const Point& p, int chunk) {
      ring.wait_empty();
      barrier_expect(landing_barrier(shared), a.copies * a.copy_rows * ROW_BYTES);
#pragma unroll 1
      for (int plane = 0; plane < PLANES; ++plane) {
        load_plane(a, map, ring.data() + plane * plane_pitch(a), landing_barrier(shared), p,
                   (item.columns.group * CHUNKS + chunk) * CHUNK + plane * (CHUNK / PLANES));
      }
      ring.next();
    });
  }
}

DEV void patch_padding(const HaloArguments& a, Shared shared, int warp) {
  Ring& ring = shared.input;
  const u32 word = a.tensors.x_padding;
  for (u32 index = blockIdx.x; index < a.items; index += gridDim.x) {
    for_each_stage(a, locate(a, index), [&](const Window&, const Point& start, int) {
      const auto is_inside = [&](int z, int y, int x) {
        return in_image(a.tensors, {0, start.z + z * IN_STEP_Z, start.y + y * IN_STEP_Y, start.x + x * IN_STEP_X});
      };
      barrier_wait(landing_barrier(shared), ring.parity);
      if (!is_inside(0, 0, 0) || !is_inside(a.box[0].value - 1, a.box[1].value - 1, a.box[2].value - 1)) {
#pragma unroll 1
        for (u32 row = warp * 32 + threadIdx.x % 32; row < a.rows.value; row += PATCH_WARPS * 32) {
          const Point p = row_in_box(a, row);
          if (is_inside(p.z, p.y, p.x)) continue;
#pragma unroll
          for (int u = 0; u < ROW_UNITS; ++u)
            store_shared(swizzled<ROW_BYTES>(ring.data() + row * ROW_BYTES + u * 16), {word, word, word, word});
        }
        fence_async();
      }
      barrier_arrive_each(ring.full());
      ring.next();
    });
  }
}

// `slope` holds two pairs whose sum is the slope. They have its sign and are not 0, so an infinity stays one.
DEV u32 activate_word(u32 word, const u32 (&slope)[2]) {
#define RELU(type) asm("max.NaN." type " %0, %0, %1;" : "+r"(word) : "r"(0))
#define LEAKY(type)                                                                             \
  asm("{.reg .b32 below; min." type " below, %0, %3; max.NaN." type " %0, %0, %3; fma.rn." type \
      " %0, below, %2, %0; fma.rn." type " %0, below, %1, %0;}"                                 \
      : "+r"(word)                                                                              \
      : "r"(slope[0]), "r"(slope[1]), "r"(0))
  if constexpr (TYPE == kFloat16 && INPUT_ACTIVATION == kRelu) RELU("f16x2");
  if constexpr (TYPE == kBFloat16 && INPUT_ACTIVATION == kRelu) RELU("bf16x2");
  if constexpr (TYPE == kFloat16 && INPUT_ACTIVATION == kLeakyRelu) LEAKY("f16x2");
  if constexpr (TYPE == kBFloat16 && INPUT_ACTIVATION == kLeakyRelu) LEAKY("bf16x2");
#undef RELU
#undef LEAKY
  if constexpr (SIZE == 2) return word;
  return narrow<kTFloat32>({activate<INPUT_ACTIVATION>(__uint_as_float(word), __uint_as_float(slope[0]))}).word[0];
}

DEV void activate_stages(const HaloArguments& a, Shared shared, int warp) {
  constexpr int BATCH = CONSUMERS == 2 ? 4 : 2, STEP = PATCH_WARPS * 512;
  Ring& ring = shared.input;
  u32 slope[2] = {__float_as_uint(a.tensors.input_slope)};
  if constexpr (SIZE == 2) {
    // The number just below the slope's magnitude, and the rest.
    slope[0] = narrow_pair<TYPE, false>(a.tensors.input_slope, a.tensors.input_slope) - 0x10001;
    const float rest = a.tensors.input_slope - widen<TYPE>(Bits<4>{slope[0]}, 0);
    slope[1] = narrow_pair<TYPE, false>(rest, rest);
  }
  for (u32 index = blockIdx.x; index < a.items; index += gridDim.x) {
    for_each_stage(a, locate(a, index), [&](const Window&, const Point&, int) {
      const u32 end = ring.data() + a.stage_bytes;
      barrier_wait(landing_barrier(shared), ring.parity);
#pragma unroll 1
      for (u32 at = ring.data() + warp * 512 + threadIdx.x % 32 * 16; at < end; at += BATCH * STEP) {
        Bits<16> units[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) units[i] = load_shared(at + i * STEP < end ? at + i * STEP : at);
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
#pragma unroll
          for (u32& word : units[i].word) word = activate_word(word, slope);
          if (at + i * STEP < end) store_shared(at + i * STEP, units[i]);
        }
      }
      fence_async();
      barrier_arrive_each(ring.full());
      __syncwarp();
      ring.next();
    });
  }
}

// GATHER_WARPS warps. A task is 32 lanes times BATCH pieces, all in flight at once. Tasks are dealt round the warps
// across stages, so that small stages are loaded several at a time.
DEV void load_input_by_gather(const HaloArguments& a, Ring ring, int warp) {
  constexpr int UNITS = ALONG_ROWS ? least(ROW_UNITS, 32 / UNIT) : 1, PIECES = ROW_UNITS / UNITS;
  constexpr int LIVE_REGISTERS = CHUNKS * PIECES == 1 ? least(Piece<UNITS>::REGISTERS, DEPTH) : Piece<UNITS>::REGISTERS;
  constexpr int BATCH = most(1, least(6, 32 / LIVE_REGISTERS));
  const int tasks = (a.rows.value * PIECES + 32 * BATCH - 1) / (32 * BATCH);
  int task = warp;
  for (u32 index = blockIdx.x; index < a.items; index += gridDim.x) {
    const Item item = locate(a, index);
    for_each_stage(a, item, [&](const Window&, const Point& start, int chunk) {
#pragma unroll 1
      for (; task < tasks; task += GATHER_WARPS) {
        Piece<UNITS> pieces[BATCH];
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

// One thread.
DEV void load_weights(const HaloArguments& a, Ring ring) {
  if constexpr (!STREAM) {
    const ColumnTile columns = locate(a, blockIdx.x).columns;
    const u32 bytes = a.slot_count[columns.tile_class] * CHUNKS * BLOCK_BYTES;
    barrier_expect(ring.full(), bytes);
    if (bytes > 0) bulk_load(ring.data(), a.tensors.packed + columns.weights, bytes, ring.full());
    return;
  }
  for (u32 index = blockIdx.x; index < a.items; index += gridDim.x) {
    const Item item = locate(a, index);
    const char* weights = a.tensors.packed + item.columns.weights;
    for_each_stage(a, item, [&](const Window& window, const Point&, int chunk) {
#pragma unroll 1
      for (int step = window.bounds[0]; step < window.bounds[PANELS]; ++step) {
        ring.wait_empty();
        barrier_expect(ring.full(), BLOCK_BYTES);
        bulk_load(ring.data(), weights + (i64(a.steps[step] >> 16) * CHUNKS + chunk) * BLOCK_BYTES, BLOCK_BYTES,
                  ring.full());
        ring.next();
      }
    });
  }
}

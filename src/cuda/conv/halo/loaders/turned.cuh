// The loader of halo.cu for a channels-first input. Each box is copied as it lies, into a ring of raw stages
// [line][channel][x], widened to whole 16 bytes along x. TURN_WARPS warps then turn it into rows of channels.
// Unlike loads into registers, this has no limit in the L1 cache on what can be in flight.
#pragma once

#include "cuda/conv/halo/halo_work.cuh"
#include "cuda/device/warp.cuh"

// TMA takes a warp of its own.
constexpr int RAW_UNIT = 16 / SIZE, FIRST_TURN_WARP = WGMMA, TURN_WARPS = INPUT_WARPS - FIRST_TURN_WARP;
static_assert(TURN_WARPS * kWarpBinBytes <= kBinBytes, "every turning warp needs a bin");

// A turn takes a few units of 8 raw pixels of one line, as 8 x 8 matrices. Pixels that the box lacks go to the warp's
// own `bin`. `lead` raw pixels lie before the box's first.
DEV void turn_halves(const HaloArguments& a, u32 from, u32 to, u32 bin, int lead, int warp) {
  constexpr int MATRICES = least(ROW_UNITS, 4), PARTS = ROW_UNITS / MATRICES;
  const u32 lane = threadIdx.x % (MATRICES * 8), pitch = a.raw_units * 16, width = a.box[2].value;
  // Counted per lane, which keeps the arithmetic off the uniform datapath, whose latency is several times as long.
  u32 turn = threadIdx.x / 32 - (CONSUMERS * 4 + FIRST_TURN_WARP);
#pragma unroll 1
  for (int left = a.turns - warp; left > 0; left -= TURN_WARPS, turn += TURN_WARPS) {
    u32 line = turn;
    const int first = peel(line, a.turns_in_line) * kUnitsInTurn;
    const u32 source = from + (line * CHUNK + lane) * pitch + first * 16,
              rows = to + line * width * ROW_BYTES + lane / 8 * 16;
    u32 held[PARTS][kUnitsInTurn][MATRICES];
#pragma unroll
    for (int i = 0; i < PARTS * kUnitsInTurn; ++i) {
      const u32 at = source + i / kUnitsInTurn * 32 * pitch + least(i % kUnitsInTurn, a.raw_units - 1 - first) * 16;
      load_matrices<true>(held[i / kUnitsInTurn][i % kUnitsInTurn], at);
    }
#pragma unroll
    for (int i = 0; i < PARTS * kUnitsInTurn; ++i) {
      u32* r = held[i / kUnitsInTurn][i % kUnitsInTurn];
#pragma unroll
      for (int m = 0; m < MATRICES; ++m) r[m] = transform_pair(a.tensors, r[m]);
#if __CUDA_ARCH__ < 900
      const u32 place = (first + i % kUnitsInTurn) * 8 + threadIdx.x % 32 / 4 - lead;
      const u32 at = swizzled<ROW_BYTES>(to + (line * width + place / IN_STEP_X) * ROW_BYTES + i / kUnitsInTurn * 64 +
                                         threadIdx.x % 4 * 4);
#pragma unroll
      for (int m = 0; m < MATRICES; ++m) {
        asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.shared.u32 [%0], %1;}" ::"r"(at ^ m * 16), "r"(r[m]),
                     "r"(u32(place % IN_STEP_X == 0 && place < width * IN_STEP_X))
                     : "memory");
      }
#else
      const u32 place = (first + i % kUnitsInTurn) * 8 + lane % 8 - lead;
      const bool kept = place % IN_STEP_X == 0 && place < width * IN_STEP_X;
      const u32 at =
          kept ? swizzled<ROW_BYTES>(rows + place / IN_STEP_X * ROW_BYTES + i / kUnitsInTurn * 64) : bin + lane * 16;
      if constexpr (MATRICES == 4) {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(at), "r"(r[0]), "r"(r[1]),
                     "r"(r[2]), "r"(r[3])
                     : "memory");
      } else {
        asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1,%2};" ::"r"(at), "r"(r[0]), "r"(r[1])
                     : "memory");
      }
#endif
    }
  }
}

// A lane takes one row.
DEV void turn_floats(const HaloArguments& a, u32 from, u32 to, int lead, int warp) {
  constexpr int BATCH = least(ROW_UNITS, 16 / UNIT);
  const u32 pitch = a.raw_units * 16;
#pragma unroll 1
  for (u32 row = warp * 32 + threadIdx.x % 32; row < a.rows.value; row += TURN_WARPS * 32) {
    u32 line = row;
    const int x = peel(line, a.box[2]);
    u32 at = from + line * CHUNK * pitch + (lead + x * IN_STEP_X) * 4;
#pragma unroll 1
    for (int first = 0; first < ROW_UNITS; first += BATCH) {
      float values[BATCH][UNIT];
#pragma unroll
      for (int i = 0; i < BATCH * UNIT; ++i, at += pitch)
        asm volatile("ld.shared.f32 %0, [%1];" : "=f"(values[i / UNIT][i % UNIT]) : "r"(at) : "memory");
#pragma unroll
      for (int u = 0; u < BATCH; ++u) {
#pragma unroll
        for (float& value : values[u]) value = transform(a.tensors, value);
        store_shared(swizzled<ROW_BYTES>(to + row * ROW_BYTES + (first + u) * 16), narrow<OPERAND>(values[u]));
      }
    }
  }
}

DEV void turn_stage(const HaloArguments& a, Shared& shared, const Point& start, int warp) {
  Ring &raw = shared.raw, &input = shared.input;
  raw.wait_full();
  input.wait_empty();
  if constexpr (SIZE == 2) {
    turn_halves(a, raw.data(), input.data(), shared.bins + warp * kWarpBinBytes, start.x & (RAW_UNIT - 1), warp);
  } else {
    turn_floats(a, raw.data(), input.data(), start.x & (RAW_UNIT - 1), warp);
  }
  if constexpr (MASKS) mask_stage<TURN_WARPS>(a, input.data(), start, warp);
  fence_async();
  barrier_arrive_each(raw.empty());
  barrier_arrive_each(input.full());
  raw.next();
  input.next();
}

#if WGMMA
// One thread.
DEV void load_raw_input(const HaloArguments& a, const TensorMap* map, Ring raw) {
  for (u32 index = blockIdx.x; index < a.items; index += gridDim.x) {
    const Item item = locate(a, index);
    for_each_stage(a, item, [&](const Window&, const Point& p, int chunk) {
      raw.wait_empty();
      barrier_expect(raw.full(), a.raw_bytes);
      tma_load(raw.data(), map, raw.full(), p.x & -RAW_UNIT, (item.columns.group * CHUNKS + chunk) * CHUNK, p.y, p.z,
               p.n);
      raw.next();
    });
  }
}

DEV void turn_input(const HaloArguments& a, const TensorMap* map, Shared shared, int warp) {
  if (warp == 0 && elect()) load_raw_input(a, map, shared.raw);
  if (warp == 0 || warp > TURN_WARPS) return;
  for (u32 index = blockIdx.x; index < a.items; index += gridDim.x) {
    for_each_stage(a, locate(a, index),
                   [&](const Window&, const Point& start, int) { turn_stage(a, shared, start, warp - 1); });
  }
}
#else
// The warps start the copy of a stage, and then turn the one before it.
DEV void turn_input(const HaloArguments& a, const BoxMap* map, Shared shared, int warp) {
  if (warp >= TURN_WARPS) return;
  const BoxCopier<16, TURN_WARPS * 32, kMaxCopiedUnits> copier(*map, threadIdx.x - CONSUMERS * 128);
  Ring raw = shared.raw;
  Point last = {-1};
  for (u32 index = blockIdx.x; index < a.items; index += gridDim.x) {
    const Item item = locate(a, index);
    for_each_stage(a, item, [&](const Window&, const Point& p, int chunk) {
      const BoxPlace box =
          BoxPlace(*map, map->data)
              .with(*map, (p.x & -RAW_UNIT) / RAW_UNIT, (item.columns.group * CHUNKS + chunk) * CHUNK, p.y, p.z, p.n);
      raw.wait_empty();
      copier.copy(raw.data(), box);
      barrier_arrive_after_copies(raw.full());
      raw.next();
      if (last.n >= 0) turn_stage(a, shared, last, warp);
      last = p;
    });
  }
  if (last.n >= 0) turn_stage(a, shared, last, warp);
}
#endif

struct TurningLoader {
  static constexpr int REGISTERS = PRODUCERS == 1 ? 40 : 56, FILLERS = TURN_WARPS * 32;
  static constexpr bool RAW_STAGES = true, READS_MAP = true;

  static DEV void init(const Shared& shared) {
    barrier_init(shared.raw.full() + threadIdx.x * 16, WGMMA ? 1 : FILLERS);
    barrier_init(shared.raw.empty() + threadIdx.x * 16, FILLERS);
  }

  static DEV void produce(const HaloArguments& a, const Map* map, const Shared& shared, int warp) {
    turn_input(a, map, shared, warp);
  }
};

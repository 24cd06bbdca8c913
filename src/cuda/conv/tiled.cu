// Implicit GEMM for any GPU from sm_75 on: mma.sync, or plain fp32 multiply-adds when OPERAND is kFloat32.
//
// Four warps compute 128 consecutive positions, which may span images, times one column tile. A step of the reduction
// is one tap and one chunk. Both operands lie in shared memory as planes [16 bytes of depth][row], so that eight rows
// are one conflict-free line for ldmatrix. The multiply-add form keeps mma's fragment layout, and so shares its
// epilogue.
//
// Constants: STAGES, ASYNC (the input needs no conversion and goes by cp.async), WARPS_ACROSS the columns.
#include "cuda/device/mend.cuh"
#include "cuda/device/pack.cuh"
#include "cuda/device/totals.cuh"

constexpr int THREADS = 128, ROWS = 128;
constexpr int WARP_ROWS = ROWS * WARPS_ACROSS / 4, WARP_COLUMNS = PANEL / WARPS_ACROSS;
constexpr int FRAGMENTS = WARP_ROWS / 16, OCTETS = WARP_COLUMNS / 8;
// The padding spreads the units of one row, which adjacent lanes write, over the banks.
constexpr int PLANE = ROWS * 16 + 128 / ROW_UNITS, INPUT_BYTES = PLANE * ROW_UNITS,
              STAGE_BYTES = INPUT_BYTES + BLOCK_BYTES;
constexpr int UNITS = ALONG_ROWS ? ROW_UNITS : 1, PIECES = ROW_UNITS / UNITS;
constexpr int WEIGHT_UNITS = (BLOCK_BYTES / 16 + THREADS - 1) / THREADS;
constexpr bool HAS_ASYNC = __CUDA_ARCH__ >= 800;

constexpr bool LONG_SUMS = OPERAND == kFloat32 && MOST_SLOTS * DEPTH > PLAIN_TERMS;

using Sums = Sum[FRAGMENTS][OCTETS * 4];

// Zeros unless `ok`. Through the L1 cache, where the next tap finds most of its input.
DEV void copy_async(u32 to, const void* from, bool ok) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(ok ? 16 : 0) : "memory");
}

// Fetches the steps in order. What cannot go by cp.async waits in registers between `fetch` and `deliver`.
class Loader {
 public:
  DEV Loader(const TiledArguments& a, const ColumnTile& columns, u32 first_row)
      : a(a),
        group(columns.group),
        slot(a.table.first[columns.tile_class]),
        weights(a.tensors.packed + columns.weights + threadIdx.x * 16) {
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      const Point q = unflatten(first_row + row(i), a.positions);
      corner[i] = {q.n, q.z * IN_STEP_Z, q.y * IN_STEP_Y, q.x * IN_STEP_X};
    }
  }

  DEV void fetch(u32 stage) {
    const Tensors& t = a.tensors;
    const Slot& tap = a.table.slots[slot];
    const int first = (CHUNKS == 1 ? 0 : chunk * CHUNK) + unit() * UNIT;
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      const Point p = {corner[i].n, corner[i].z + tap.offset[0], corner[i].y + tap.offset[1],
                       corner[i].x + tap.offset[2]};
      if constexpr (ASYNC) {
        if (chunk == 0)
          pixel[i] = in_image(t, p) ? advance(t.x, offset_of(p, t.x_strides) + i64(group) * CIN) : nullptr;
        const bool ok = pixel[i] != nullptr && (DEPTH % CHUNK == 0 || first < DEPTH);
        copy_async(stage + unit() * PLANE + row(i) * 16, ok ? advance(pixel[i], first) : t.x, ok);
      } else {
        pieces[i].load(t, p, group, first);
      }
    }
#pragma unroll
    for (int i = 0; i < WEIGHT_UNITS; ++i) {
      if constexpr (HAS_ASYNC) {
        if (has_weight(i)) copy_async(weight_at(stage, i), weights + i * THREADS * 16, true);
      } else {
        weight_units[i] = load_if<16>(has_weight(i), weights + i * THREADS * 16);
      }
    }
    weights += BLOCK_BYTES;
    if (++chunk == CHUNKS) chunk = 0, ++slot;
  }

  DEV void deliver(u32 stage) const {
    if constexpr (!ASYNC) {
#pragma unroll
      for (int i = 0; i < PIECES; ++i) {
#pragma unroll
        for (int u = 0; u < UNITS; ++u)
          store_shared(stage + (unit() + u) * PLANE + row(i) * 16, pieces[i].unit(a.tensors, u));
      }
    }
    if constexpr (!HAS_ASYNC) {
#pragma unroll
      for (int i = 0; i < WEIGHT_UNITS; ++i) {
        if (has_weight(i)) store_shared(weight_at(stage, i), weight_units[i]);
      }
    }
  }

 private:
  static DEV int row(int i) { return (threadIdx.x + i * THREADS) / PIECES; }
  static DEV int unit() { return threadIdx.x % PIECES; }
  static DEV bool has_weight(int i) {
    return (i + 1) * THREADS * 16 <= BLOCK_BYTES || (threadIdx.x + i * THREADS) * 16 < BLOCK_BYTES;
  }
  static DEV u32 weight_at(u32 stage, int i) { return stage + INPUT_BYTES + (threadIdx.x + i * THREADS) * 16; }

  const TiledArguments& a;
  int group, slot, chunk = 0;
  const char* weights;
  Point corner[PIECES];
  const char* pixel[PIECES];
  Piece<UNITS> pieces[PIECES];
  Bits<16> weight_units[WEIGHT_UNITS];
};

// `input` and `weights` are the warp's first row and column in plane 0.
DEV void multiply_on_tensor_cores(Sums& sums, u32 input, u32 weights) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (int u = 0; u < ROW_UNITS; u += 2) {
    u32 a[FRAGMENTS][4], b[OCTETS][2];
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i)
      load_matrices<false>(a[i], input + (u + lane / 16) * PLANE + (i * 16 + lane % 16) * 16);
#pragma unroll
    for (int j = 0; j < OCTETS; j += 2) {
      const u32 at = weights + ((u + lane / 8 % 2) * PANEL + j * 8 + lane % 8) * 16;
      if (j + 1 < OCTETS) {
        u32 both[4];
        load_matrices<false>(both, at + lane / 16 * 128);
        b[j][0] = both[0], b[j][1] = both[1], b[j + 1][0] = both[2], b[j + 1][1] = both[3];
      } else {
        load_matrices(b[j], at);
      }
    }
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) {
#pragma unroll
      for (int j = 0; j < OCTETS; ++j) warp_multiply<OPERAND>(&sums[i][4 * j], a[i], b[j]);
    }
  }
}

// Skips a hole, which would make a NaN of an infinity or a NaN from outside the window. One test serves a whole unit
// unless a group or a tap can end within it.
DEV void add_product(Sum& sum, float x, const Bits<16>& weights, int k) {
  constexpr bool WHOLE_UNITS = (MERGED == 1 && !FOLDED) || CIN / MERGED % 4 == 0;
  float result = sum;
  if constexpr (HOLES) {
    asm("{.reg .pred p; setp.ne.u32 p, %3, 0x80000000; @p fma.rn.f32 %0, %1, %2, %0;}"
        : "+f"(result)
        : "f"(x), "f"(widen<kFloat32>(weights, k)), "r"(weights.word[WHOLE_UNITS ? 0 : k]));
  } else {
    result += x * widen<kFloat32>(weights, k);
  }
  sum = result;
}

DEV void multiply_on_cuda_cores(Sums& sums, u32 input, u32 weights) {
  const u32 lane = threadIdx.x % 32;
  constexpr int UNROLLED = PANEL >= 64 ? 1 : ROW_UNITS;  // a wide tile would spill
#pragma unroll UNROLLED
  for (int u = 0; u < ROW_UNITS; ++u) {
    Bits<16> a[FRAGMENTS * 2];
#pragma unroll
    for (int r = 0; r < FRAGMENTS * 2; ++r) a[r] = load_shared(input + u * PLANE + (r * 8 + lane / 4) * 16);
#pragma unroll
    for (int c = 0; c < OCTETS * 2; ++c) {
      const Bits<16> b = load_shared(weights + (u * PANEL + c / 2 * 8 + lane % 4 * 2 + c % 2) * 16);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
#pragma unroll
        for (int r = 0; r < FRAGMENTS * 2; ++r)
          add_product(sums[r / 2][c / 2 * 4 + r % 2 * 2 + c % 2], widen<kFloat32>(a[r], k), b, k);
      }
    }
  }
}

// The totals must not cost a narrow tile its third block on a multiprocessor.
KERNEL __launch_bounds__(THREADS, LONG_SUMS&& ASYNC&& PANEL <= 64 ? 3 : 2)
    ENTRY(run)(const __grid_constant__ TiledArguments a) {
  extern __shared__ __align__(128) char memory[];
  const u32 ring = shared_address(memory), warp = threadIdx.x / 32,
            first_row = blockIdx.x / (GROUPS * COLUMN_TILES) * ROWS;
  const u32 warp_row = warp / WARPS_ACROSS * WARP_ROWS, warp_column = warp % WARPS_ACROSS * WARP_COLUMNS;
  const ColumnTile columns = column_tile(blockIdx.x % (GROUPS * COLUMN_TILES), a.table.classes);
  const int steps = (a.table.first[columns.tile_class + 1] - a.table.first[columns.tile_class]) * CHUNKS;
  const auto position = [&](int i, int h) {
    return unflatten(first_row + warp_row + i * 16 + h * 8 + threadIdx.x % 32 / 4, a.positions);
  };
  const auto fragment = [&](int i) -> Fragment<WARP_COLUMNS> {
    return {a.tensors, columns.group, columns.tile * PANEL + warp_column, {position(i, 0), position(i, 1)}};
  };
  Loader loader(a, columns, first_row);
  follow_previous_kernel();

  Sums sums;
  using Earlier = Totals<LONG_SUMS ? FRAGMENTS * OCTETS * 4 : 0>;
  Earlier::Room room;
  Earlier totals(room);
#pragma unroll
  for (int i = 0; i < FRAGMENTS; ++i) fragment(i).begin(sums[i]);

#pragma unroll 1
  for (int step = 1 - STAGES; step < steps; ++step) {
    const u32 ahead = step + STAGES - 1, filling = ring + ahead % STAGES * STAGE_BYTES;
    if (step >= 0) {
      if constexpr (HAS_ASYNC) wait_for_copies<STAGES - 2>();
      __syncthreads();
    }
    if (ahead < steps) loader.fetch(filling);
    if constexpr (HAS_ASYNC) commit_copies();
    if (step >= 0) {
      const u32 stage = ring + u32(step) % STAGES * STAGE_BYTES, input = stage + warp_row * 16,
                weights = stage + INPUT_BYTES + warp_column * 16;
      if constexpr (OPERAND == kFloat32) {
        if (u32(step) % (RUNNING_TERMS / CHUNK) == 0) totals.take_from(sums);
        multiply_on_cuda_cores(sums, input, weights);
      } else {
        multiply_on_tensor_cores(sums, input, weights);
      }
    }
    if (ahead < steps) loader.deliver(filling);
  }

  totals.add_to(sums);
  u32 spoilt = 0;
#pragma unroll
  for (int i = 0; i < FRAGMENTS; ++i) {
    if (is_spoilt(sums[i])) {
      spoilt |= 1 << i;
    } else {
      fragment(i).store(sums[i]);
    }
  }
  const char* weights = a.tensors.packed + columns.weights;
#pragma unroll 1
  for (; spoilt != 0; spoilt &= spoilt - 1) {
    const int i = __ffs(spoilt) - 1;
    mend<WARP_COLUMNS>(a.tensors, columns, weights, warp_column, {position(i, 0), position(i, 1)},
                       [&](int, auto visit) {
                         const Slot* slots = a.table.slots + a.table.first[columns.tile_class];
#pragma unroll 1
                         for (int slot = 0; slot < steps / CHUNKS; ++slot) {
                           if (!visit(slot, {0, slots[slot].offset[0], slots[slot].offset[1], slots[slot].offset[2]}))
                             return;
                         }
                       });
  }
}

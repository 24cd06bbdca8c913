// Asynchronous copies and warp-wide matrix instructions, with stand-ins on older GPUs.
#pragma once

#include "cuda/device/element.cuh"

// 16 bytes, or zeros unless `ok`. They have arrived after wait_for_copies() and a barrier.
DEV void copy_unit(u32 to, const void* from, bool ok) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(ok ? 16 : 0) : "memory");
#else
  store_shared(to, load_if<16>(ok, from));
#endif
}

DEV void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING>
DEV void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool TRANSPOSE = false, int COUNT>
DEV void load_matrices(u32 (&m)[COUNT], u32 at) {
#define LOAD(form)                                                                       \
  if constexpr (COUNT == 4) {                                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                        \
                 : "r"(at)                                                               \
                 : "memory");                                                            \
  } else {                                                                               \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" form ".shared.b16 {%0,%1}, [%2];"       \
                 : "=r"(m[0]), "=r"(m[1])                                                \
                 : "r"(at)                                                               \
                 : "memory");                                                            \
  }
  if constexpr (TRANSPOSE) {
    LOAD(".trans")
  } else {
    LOAD("")
  }
#undef LOAD
}

// An 8 x 8 matrix of 16 bits, of which lane l has two adjacent elements of row l / 4.
DEV u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

DEV void store_transposed(const u32 (&m)[4], u32 at) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0,%1,%2,%3};" ::"r"(m[0]), "r"(m[1]), "r"(m[2]),
               "r"(m[3]), "r"(at)
               : "memory");
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 to = __shfl_sync(~0u, at, i * 8 + lane / 4) + lane % 4 * 4;
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(transposed(m[i])) : "memory");
  }
#endif
}

// d[16 x 8] += a[16 x 8] * b[8 x 8]', in a type T of 16 bits.
template <int T>
DEV void warp_multiply_half(float* d, u32 upper_a, u32 lower_a, u32 b) {
#define MMA(type)                                                                                               \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                          \
      : "r"(upper_a), "r"(lower_a), "r"(b))
  if constexpr (T == kBFloat16) MMA("bf16");
  if constexpr (T != kBFloat16) MMA("f16");
#undef MMA
}

// d[16 x 8] += a[16 x 32 bytes] * b[8 x 32 bytes]', in type T. bf16 and tf32 need sm_80, and fp8 sm_89.
template <int T>
DEV void warp_multiply(float* d, const u32 (&a)[4], const u32 (&b)[2]) {
#define SUMS "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#if __CUDA_ARCH__ >= 800
#define MMA(name, bytes, integer, one, infinity, type, depth, ...)   \
  if constexpr (T == name)                                           \
    asm("mma.sync.aligned.m16n8" depth ".row.col.f32." type "." type \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : SUMS                                                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  if constexpr (!format_of(T).integer && T != kFloat32) {
    TILEFOLD_FORMATS(MMA)
  }
#undef MMA
#else
#pragma unroll
  for (int k = 0; k < 2; ++k) warp_multiply_half<kFloat16>(d, a[2 * k], a[2 * k + 1], b[k]);
#endif
#undef SUMS
}

#ifdef INTEGER_TYPES
template <int T>
DEV void warp_multiply(u32* d, const u32 (&a)[4], const u32 (&b)[2]) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k32.row.col.s32." INTEGER_TYPES
      ".s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32." INTEGER_TYPES ".s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1])
        : "r"(a[i]), "r"(b[i / 2]));
  }
#endif
}
#endif

// One step of the depth for BLOCKS times 16 rows by COLUMNS columns. The smaller side is held while the other passes
// by. `begin` loads what the first products need, so that a caller can have that under way early. load_rows(block,
// fragment) gives a block's operand, and load_columns(first column, fragment) that of 8 or 16 columns.
template <int T, int BLOCKS, int COLUMNS>
class WarpStep {
  static constexpr int PAIRS = (COLUMNS + 15) / 16;
  static constexpr bool HOLDS_ROWS = BLOCKS <= PAIRS;
  static constexpr int HELD = least(BLOCKS, PAIRS), PASSING = most(BLOCKS, PAIRS);

 public:
  template <class LoadRows, class LoadColumns>
  DEV void begin(LoadRows load_rows, LoadColumns load_columns) {
    load(!HOLDS_ROWS, 0, passing, load_rows, load_columns);
#pragma unroll
    for (int i = 0; i < HELD; ++i) load(HOLDS_ROWS, i, held[i], load_rows, load_columns);
  }

  template <class Sum, int SUMS, class LoadRows, class LoadColumns>
  DEV void finish(Sum (&sums)[BLOCKS][SUMS], int first_sum, LoadRows load_rows, LoadColumns load_columns) {
    finish(sums, first_sum, load_rows, load_columns,
           [](int, Sum* own, const u32(&rows)[4], const u32(&columns)[2]) { warp_multiply<T>(own, rows, columns); });
  }

  // multiply(block, its four sums, rows, columns) stands for `warp_multiply`.
  template <class Sum, int SUMS, class LoadRows, class LoadColumns, class Multiply>
  DEV void finish(Sum (&sums)[BLOCKS][SUMS], int first_sum, LoadRows load_rows, LoadColumns load_columns,
                  Multiply multiply) {
#pragma unroll
    for (int p = 0; p < PASSING; ++p) {
      if (p > 0) load(!HOLDS_ROWS, p, passing, load_rows, load_columns);
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const u32(&rows)[4] = HOLDS_ROWS ? held[i] : passing, (&columns)[4] = HOLDS_ROWS ? passing : held[i];
        const int block = HOLDS_ROWS ? i : p, pair = HOLDS_ROWS ? p : i;
        Sum* const own = &sums[block][first_sum + pair * 8];
        multiply(block, own, rows, {columns[0], columns[1]});
        if (is_whole(pair)) multiply(block, own + 4, rows, {columns[2], columns[3]});
      }
    }
  }

 private:
  static DEV bool is_whole(int pair) { return pair * 16 + 16 <= COLUMNS; }

  template <class LoadRows, class LoadColumns>
  static DEV void load(bool rows, int i, u32 (&fragment)[4], LoadRows load_rows, LoadColumns load_columns) {
    if (rows) return load_rows(i, fragment);
    if (is_whole(i)) return load_columns(i * 16, fragment);
    load_columns(i * 16, reinterpret_cast<u32(&)[2]>(fragment));
  }

  u32 held[HELD][4], passing[4];
};

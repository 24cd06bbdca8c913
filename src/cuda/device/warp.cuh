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
    asm volatile("{.reg .b32 t; movmatrix.sync.aligned.m8n8.trans.b16 t, %1; st.shared.b32 [%0], t;}" ::"r"(to),
                 "r"(m[i])
                 : "memory");
  }
#endif
}

// d[16 x 8] += a[16 x 32 bytes] * b[8 x 32 bytes]', in type T. bf16 and tf32 need sm_80.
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
  for (int k = 0; k < 2; ++k) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : SUMS
        : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
  }
#endif
#undef SUMS
}

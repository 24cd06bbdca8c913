// Hopper's copy engine and wgmma as inline PTX. Target: sm_90a.
#pragma once

#include "cuda/device/barriers.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEV void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEV void bulk_load(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

DEV void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

// Coordinates run innermost first. What lies outside the tensor arrives as zeros, and counts toward the barrier's
// bytes.
DEV void tma_load(u32 to, const TensorMap* map, u32 barrier, int c0, int c1, int c2, int c3, int c4) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5,%6,%7}], "
      "[%2];" ::"r"(to),
      "l"(map), "r"(barrier), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4)
      : "memory");
}

// A K-major operand. Moving it by 16 bytes adds 1 to `lo`, whatever the swizzle: TMA and wgmma both take that from the
// absolute address, as `swizzled` does.
struct Descriptor {
  u32 lo, hi;
  DEV Descriptor operator+(u32 units) const { return {lo + units, hi}; }
};

// `row` is the swizzle's width in bytes, or 16 for none. `octet_bytes` lie between groups of 8 rows, and `unit_bytes`
// between the two halves of an unswizzled step of the reduction.
DEV Descriptor describe(u32 start, u32 row, u32 octet_bytes, u32 unit_bytes = 16) {
  const u32 mode = row == 128 ? 1 : row == 64 ? 2 : row == 32 ? 3 : 0;
  return {(start & 0x3ffff) >> 4 | unit_bytes >> 4 << 16, octet_bytes >> 4 | mode << 30};
}

DEV void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEV void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of the sums across a fence or a wait.
template <int REGISTERS>
DEV void pin(float (&sums)[REGISTERS]) {
#pragma unroll
  for (int i = 0; i < REGISTERS; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int REGISTERS>
DEV void pin(u32 (&sums)[REGISTERS]) {
#pragma unroll
  for (int i = 0; i < REGISTERS; ++i) asm volatile("" : "+r"(sums[i])::"memory");
}

#ifdef UNPIPELINED  // see compile() in nvrtc.cpp
#define WHOLE_WGMMA(adds) \
  "wgmma.fence.sync.aligned;" WGMMA_TEXT(adds) "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
#else
#define WHOLE_WGMMA WGMMA_TEXT
#endif

// sums[64 x PANEL] += a[64 x 32 bytes] * b[PANEL x 32 bytes]'. The host spells out the instruction and its registers,
// for one of these forms.
template <class Sum>
DEV void wgmma(Sum* sums, Descriptor a, Descriptor b) {
  asm volatile(WHOLE_WGMMA("1") : WGMMA_SUMS("+", sums) : "r"(b.lo), "r"(b.hi), "r"(a.lo), "r"(a.hi));
}

// The same with `a` in registers, as mma.sync takes it. They must not change until the product has been waited for.
template <class Sum>
DEV void wgmma(Sum* sums, const u32 (&a)[4], Descriptor b) {
  asm volatile(WHOLE_WGMMA("1")
               : WGMMA_SUMS("+", sums)
               : "r"(b.lo), "r"(b.hi), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
}

// The first with = in place of +=.
template <class Sum>
DEV void wgmma_anew(Sum* sums, Descriptor a, Descriptor b) {
  asm volatile(WHOLE_WGMMA("0") : WGMMA_SUMS("=", sums) : "r"(b.lo), "r"(b.hi), "r"(a.lo), "r"(a.hi));
}

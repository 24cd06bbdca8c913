// What lets some warps fill a ring in shared memory while others read it: barriers whose phases have a parity.
// They are mbarriers from sm_80 on, and a pair of words before that. Constants: WGMMA, which comes with TMA.
#pragma once

#include "cuda/device/common.cuh"

// Makes ordinary writes to shared memory, barrier initialisation too, visible to TMA and wgmma.
DEV void fence_async() {
#if WGMMA
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Sets the registers of each thread of a warpgroup, which all started with LAUNCHED. On other chips they keep those.
template <int WANTED, int LAUNCHED>
DEV void set_registers() {
#if WGMMA
  if constexpr (WANTED < LAUNCHED) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(WANTED));
  if constexpr (WANTED > LAUNCHED) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(WANTED));
#endif
}

// barrier_arrive is one arrival for the whole warp. barrier_arrive_each is one for each lane, which releases that
// lane's own accesses to shared memory. barrier_wait gives up after seconds, so that a deadlock is a launch failure and
// no hang.
#if __CUDA_ARCH__ >= 800
DEV void barrier_init(u32 barrier, u32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

DEV void barrier_arrive_each(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
#else
// The first word has the phase above 16 bits of arrivals, and the second the arrivals of a phase.
DEV void barrier_init(u32 barrier, u32 count) {
  asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(barrier), "r"(0), "r"(count) : "memory");
}

DEV void add_arrivals(u32 barrier, u32 arrivals) {
  __syncwarp();
  asm volatile(
      "{.reg .pred p; .reg .u32 n, all; mov.u32 n, %%laneid; setp.eq.u32 p, n, 0; fence.acq_rel.cta;\n"
      "ld.shared.u32 all, [%0 + 4]; @p atom.shared.add.u32 n, [%0], %1; add.u32 n, n, %1; and.b32 n, n, 0xffff;\n"
      "setp.eq.and.u32 p, n, all, p; sub.u32 all, 0x10000, all; @p red.shared.add.u32 [%0], all;}" ::"r"(barrier),
      "r"(arrivals)
      : "memory");
}

DEV void barrier_arrive_each(u32 barrier) { add_arrivals(barrier, 32); }
#endif

#if __CUDA_ARCH__ >= 900
// True in one lane of a converged warp.
DEV bool elect() {
  u32 yes;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(yes));
  return yes;
}

DEV void barrier_arrive(u32 barrier) {
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(barrier)
               : "memory");
}

DEV void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred p; .reg .u32 n; mov.u32 n, 0;\n"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra.uni DONE;\n"
      "add.u32 n, n, 1; setp.lt.u32 p, n, 1000000; @p bra.uni AGAIN; trap;\n"
      "DONE:}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}
#else
DEV void barrier_arrive(u32 barrier) {
#if __CUDA_ARCH__ >= 800
  __syncwarp();
  asm volatile("{.reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(barrier),
               "r"(threadIdx.x % 32)
               : "memory");
#else
  add_arrivals(barrier, 1);
#endif
}

#if __CUDA_ARCH__ >= 800
#define TEST_BARRIER "mbarrier.test_wait.parity.shared::cta.b64 p, [%0], %1;"
#else
#define TEST_BARRIER "{.reg .u32 w; ld.acquire.cta.shared.u32 w, [%0]; bfe.u32 w, w, 16, 1; setp.ne.u32 p, w, %1;}"
#endif

// A test does not suspend the warp, so it naps: spinning would take shared memory's cycles from the products.
DEV void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; .reg .u32 n;" TEST_BARRIER
               "@p bra.uni DONE; mov.u32 n, 0;\n"
               "AGAIN: nanosleep.u32 200;" TEST_BARRIER
               "@p bra.uni DONE;\n"
               "add.u32 n, n, 1; setp.lt.u32 p, n, 20000000; @p bra.uni AGAIN; trap;\n"
               "DONE:}" ::"r"(barrier),
               "r"(parity)
               : "memory");
}
#endif

// One arrival for each lane, once its `copy_unit`s so far have landed.
DEV void barrier_arrive_after_copies(u32 barrier) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
#else
  barrier_arrive_each(barrier);
#endif
}

// One side's place in a ring of stages, each with a `full` and an `empty` barrier.
struct Ring {
  u32 barriers, start, stage_bytes, stages;
  u32 stage = 0, parity = 0;

  DEV u32 data() const { return start + stage * stage_bytes; }
  DEV u32 full() const { return barriers + stage * 16; }
  DEV u32 empty() const { return full() + 8; }
  DEV void wait_full() const { barrier_wait(full(), parity); }
  DEV void wait_empty() const { barrier_wait(empty(), parity ^ 1); }
  DEV void next() {
    const bool wraps = stage + 1 == stages;
    stage = wraps ? 0 : stage + 1;
    parity ^= wraps;
  }
};

// Spreads eight adjacent rows of ROW bytes over the banks. It goes by the absolute address, so an operand may start at
// any row of a stage.
template <int ROW>
DEV u32 swizzled(u32 at) {
  return at ^ (at >> 3 & (ROW - 16));
}

// What every kernel starts from: its arguments, the layer's constants, and a few compile-time and index helpers.
#pragma once

#include "cuda/device/arguments.hpp"

using namespace tilefold::cuda;

#include "constants.hpp"  // written by the host for each layer

#define DEV __device__ __forceinline__
#define KERNEL extern "C" __global__ void

template <int I>
struct Int {
  static constexpr int value = I;
};

template <bool FIRST, class A, class B>
struct Either {
  using Type = A;
};
template <class A, class B>
struct Either<false, A, B> {
  using Type = B;
};

template <int END, int BEGIN = 0, class F>
DEV void static_for(F f) {
  if constexpr (END - BEGIN == 1) {
    f(Int<BEGIN>());
  } else if constexpr (END > BEGIN) {
    static_for<(BEGIN + END) / 2, BEGIN>(f);
    static_for<END, (BEGIN + END) / 2>(f);
  }
}

DEV constexpr int least(int a, int b) { return a < b ? a : b; }
DEV constexpr int most(int a, int b) { return a < b ? b : a; }
DEV constexpr int gcd(int a, int b) { return b == 0 ? a : gcd(b, a % b); }
DEV bool within(int at, int extent) { return u32(at) < u32(extent); }

DEV u32 divide(u32 n, const Divisor& d) { return (__umulhi(n, d.multiplier) + n) >> d.shift; }

// Leaves the quotient in `n`, and returns the remainder.
DEV int peel(u32& n, const Divisor& d) {
  const u32 quotient = divide(n, d), remainder = n - quotient * d.value;
  n = quotient;
  return remainder;
}

struct Point {
  int n, z, y, x;
};

DEV Point unflatten(u32 index, const Divisor (&extents)[3]) {
  const int x = peel(index, extents[2]), y = peel(index, extents[1]), z = peel(index, extents[0]);
  return {int(index), z, y, x};
}

DEV i64 offset_of(const Point& p, const Strides& s) { return p.n * s.n + p.z * s.z + p.y * s.y + p.x * s.x; }

// `BLOCK` channels lie together, or all of them if it is 0. `stride` stands for `s.c`, so that a caller can make it
// constant.
template <int BLOCK>
DEV i64 channel_offset(u32 channel, const Strides& s, i64 stride) {
  if constexpr (BLOCK == 0) return channel * stride;
  return channel / most(BLOCK, 1) * s.block + channel % most(BLOCK, 1) * stride;
}

// From sm_90 on, a kernel may start while the one before it in the stream ends. Every thread calls this before it
// touches global memory.
DEV void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// `follow_previous_kernel` does this too. It is for a kernel that has work to do ahead of that.
DEV void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Into the L2, which every write passes too. So it is safe while the previous kernel still runs.
DEV void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

DEV u32 shared_address(const void* p) { return u32(__cvta_generic_to_shared(p)); }

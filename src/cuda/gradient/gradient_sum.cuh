// The end of every sum over pixels. Blocks write their shares to copies of their own, and `reduce` adds those in a
// fixed order, so the result does not depend on which block ends first.
#pragma once

#include "cuda/device/element.cuh"
#include "cuda/gradient/gradient_arguments.hpp"

constexpr int HALF = SIZE == 2 ? TYPE : kFloat16;
enum { kStore, kStoreNarrow, kAdd };

// Only one thread ever adds to an element, so its additions keep their order. Adding 0 keeps ptxas from moving
// wgmma's sums about: see compile() in nvrtc.cpp.
template <int MODE>
DEV void put(bool ok, const Destination& to, i64 at, float sum) {
  sum += 0.0f;
  if constexpr (MODE == kStoreNarrow) store_if(ok, advance<2>(to.data, at), narrow<HALF>({sum}));
  if constexpr (MODE == kStore) store_if(ok, advance<4>(to.data, at), narrow<kFloat32>({sum}));
  if constexpr (MODE == kAdd) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add.f32 [%1], %2;}" ::"r"(u32(ok)),
                 "l"(advance<4>(to.data, at)), "f"(sum));
  }
}

// Calls write(the mode as an Int).
template <class Write>
DEV void with_mode(const Destination& to, bool add, Write write) {
  if (SIZE == 2 && to.narrow) {
    write(Int<kStoreNarrow>());
  } else if (add) {
    write(Int<kAdd>());
  } else {
    write(Int<kStore>());
  }
}

DEV i64 tap_offset(const Destination& to, int z, int y, int x) { return z * to.tap[0] + y * to.tap[1] + x * to.tap[2]; }

DEV i64 element_offset(const SumArguments& a, u32 element) {
  const int in = peel(element, a.in_channels);
  const Point tap = unflatten(element, a.kernel);
  u32 group = tap.n;
  const int out = peel(group, a.out_channels);
  return group * a.to.group + out * a.to.out + in * a.to.in + tap_offset(a.to, tap.z, tap.y, tap.x);
}

DEV void store_turned(const SumArguments& a, u32 corner, float* turn, const float (&sums)[4]) {
  const int quads = a.turned / 4, tap = threadIdx.x / quads, taps = a.taps.value, pitch = taps | 1;
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    if (tap < taps) turn[(threadIdx.x % quads * 4 + e) * pitch + tap] = sums[e];
  }
  __syncthreads();
  const i64 start = element_offset(a, corner);
  with_mode(a.to, false, [&](auto mode) {
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const u32 i = e * kGradientThreads + threadIdx.x, in = divide(i, a.taps);
      const int place = i - in * taps;
      if (in < a.turned)
        put<mode.value>(true, a.to, start + in * a.to.in + place * a.tap_stride, turn[in * pitch + place]);
    }
  });
}

// A thread takes four elements from every `ways`-th copy.
KERNEL __launch_bounds__(kGradientThreads) ENTRY(reduce)(const __grid_constant__ SumArguments a) {
  __shared__ __align__(16) float shares[kGradientThreads * 3 / 2][4];  // the rest is for an odd pitch
  const int lanes = kGradientThreads / a.ways, way = threadIdx.x / lanes;
  u32 first = (blockIdx.x * lanes + threadIdx.x % lanes) * 4, corner = 0;
  if (a.turned > 0) {
    u32 filter = blockIdx.x * a.turned;
    const u32 in = peel(filter, a.in_channels), tap = threadIdx.x / (a.turned / 4);
    corner = filter * a.taps.value * a.in_channels.value + in;
    first = tap < a.taps.value ? corner + tap * a.in_channels.value + threadIdx.x * 4 % a.turned : a.elements;
  }
  const i64 start = element_offset(a, first);
  float sums[4] = {};
  follow_previous_kernel();
  constexpr int BATCH = 4;
  for (int copy = way; copy < a.count; copy += BATCH * a.ways) {
    Bits<16> parts[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int mine = copy + i * a.ways;
      parts[i] = load_if<16>(first < a.elements && mine < a.count, a.copies + i64(mine) * a.pitch + first);
    }
#pragma unroll
    for (int i = 0; i < BATCH * 4; ++i) sums[i % 4] += widen<kFloat32>(parts[i / 4], i % 4);
  }
  if (a.turned > 0) return store_turned(a, corner, shares[0], sums);
  if (a.ways > 1) {
    store_shared(shared_address(shares[threadIdx.x]), narrow<kFloat32>(sums));
    __syncthreads();
    if (way > 0) return;
    for (int other = 1; other < a.ways; ++other) {
#pragma unroll
      for (int e = 0; e < 4; ++e) sums[e] += shares[threadIdx.x + other * lanes][e];
    }
  }
  if (a.vectors && a.to.narrow) return store_if(first < a.elements, advance<2>(a.to.data, start), narrow<HALF>(sums));
  if (a.vectors) return store_if(first < a.elements, advance<4>(a.to.data, start), narrow<kFloat32>(sums));
  with_mode(a.to, false, [&](auto mode) {
#pragma unroll
    for (int e = 0; e < 4; ++e) put<mode.value>(first + e < a.elements, a.to, element_offset(a, first + e), sums[e]);
  });
}

// Copies float32 to two dense channels-last tensors of bfloat16, whose sum has 16 bits of each value. A thread takes 16
// channels of one pixel, RUN to a load. With ALONG, adjacent lanes take adjacent pixels.
#include "cuda/device/element.cuh"
#include "cuda/gradient/gradient_arguments.hpp"

KERNEL __launch_bounds__(kGradientThreads) ENTRY(run)(const __grid_constant__ HalvesArguments a) {
  u32 outer = blockIdx.x * kGradientThreads + threadIdx.x;
  const bool idle = outer >= a.threads;
  const u32 inner = peel(outer, a.inner), first = (ALONG ? outer : inner) * 16;
  const Point p = unflatten(ALONG ? inner : outer, a.extents);
  const char* from = advance(a.from, offset_of(p, a.from_strides) + first * a.from_strides.c);
  char* to = advance<2>(a.to, offset_of(p, a.to_strides) + first);
  follow_previous_kernel();
  Bits<4 * RUN> runs[16 / RUN];
#pragma unroll
  for (int i = 0; i < 16; i += RUN)
    runs[i / RUN] = load_if<4 * RUN>(!idle && first + i < a.channels, advance(from, i * a.from_strides.c));
#pragma unroll
  for (int unit = 0; unit < 16; unit += 8) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = widen<kFloat32>(runs[(unit + i) / RUN], i % RUN);
    // The largest floats would round to infinity, and make a NaN with a zero of the other tensor.
    float clamped[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) clamped[i] = fminf(fmaxf(values[i], -0x1.fep127f), 0x1.fep127f);
    const Bits<16> high = narrow<kBFloat16>(clamped);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] -= widen<kBFloat16>(high, i);
    store_if(!idle && first + unit < a.channels, to + unit * 2, high);
    store_if(!idle && first + unit < a.channels, to + unit * 2 + a.low_offset, narrow<kBFloat16>(values));
  }
}

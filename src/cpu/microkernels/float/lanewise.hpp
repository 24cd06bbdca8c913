// The microkernels of depthwise and small-group layers, where each lane is an output channel with inputs of its own.
//
// A block of pixels along a row stays in registers. Within a run of taps the window slides: each input vector is loaded
// once and multiplied by every weight of the run.
#pragma once

#include "cpu/microkernels/float/products.hpp"

namespace tilefold::cpu::kernels {

template <class Isa, int kPixels, int kTaps>
TILEFOLD_INLINE void slide(const float* a, int64_t a_step, const float* b, typename Isa::Vec* sums) {
  typename Isa::Vec weights[kTaps];
  TILEFOLD_UNROLL
  for (int64_t t = 0; t < kTaps; ++t) weights[t] = Isa::in_register(Isa::load(b + t * Isa::kLanes));
  TILEFOLD_UNROLL
  for (int i = 0; i < kPixels + kTaps - 1; ++i, a += a_step) {
    __asm__("" : "+r"(a));  // one moving pointer, rather than a register for each multiple of the step
    const auto value = Isa::in_register(Isa::load(a));
    TILEFOLD_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      if (i >= t && i - t < kPixels) sums[i - t] = Isa::fma(value, weights[t], sums[i - t]);
    }
  }
}

template <class Isa, int kPixels>
[[gnu::noinline]] void multiply_lanewise_block(const LanewiseArgs& args, int64_t first) {
  const int64_t a_step = args.a_step, addend_step = args.addend_step, c_step = args.c_step;
  for (int64_t channel = 0, vector = 0; channel < args.channels; channel += Isa::kLanes, ++vector) {
    typename Isa::Vec sums[kPixels];
    TILEFOLD_UNROLL
    for (int i = 0; i < kPixels; ++i) sums[i] = typename Isa::Vec{};
    const float *a = args.a + first * a_step + channel, *b = args.b + vector * args.b_step;
    for (const TapRun *run = args.runs, *end = run + args.run_count; run != end; b += run->taps * Isa::kLanes, ++run) {
      static_assert(kLongestRun == 5);
      if (run->taps == 3) {
        slide<Isa, kPixels, 3>(a + run->offset, a_step, b, sums);
      } else if (run->taps == 1) {
        slide<Isa, kPixels, 1>(a + run->offset, a_step, b, sums);
      } else if (run->taps == 2) {
        slide<Isa, kPixels, 2>(a + run->offset, a_step, b, sums);
      } else if (run->taps == 4) {
        slide<Isa, kPixels, 4>(a + run->offset, a_step, b, sums);
      } else {
        slide<Isa, kPixels, 5>(a + run->offset, a_step, b, sums);
      }
    }
    const auto low = Isa::broadcast(args.bounds.low), high = Isa::broadcast(args.bounds.high);
    const float* addend = args.addend + first * addend_step + channel;
    float* c = args.c + first * c_step + channel;
    if (const int64_t count = args.channels - channel; count < Isa::kLanes) {
      typename Isa::Vec ends[kPixels];
      TILEFOLD_UNROLL
      for (int i = 0; i < kPixels; ++i) ends[i] = sums[i];
      for (int i = 0; i < kPixels; ++i, addend += addend_step, c += c_step)
        Isa::store_first(c, Isa::within(ends[i] + Isa::load(addend), low, high), count);
      return;
    }
    TILEFOLD_UNROLL
    for (int i = 0; i < kPixels; ++i, addend += addend_step, c += c_step) {
      __asm__("" : "+r"(addend), "+r"(c));
      Isa::store(c, Isa::within(sums[i] + Isa::load(addend), low, high));
    }
  }
}

template <class Isa>
void multiply_lanewise(const LanewiseArgs& args) {
  constexpr int kMost = Isa::kRegisters >= 32 ? 14 : 10;  // beside the longest run's weights and one input
  for_even_blocks<kMost>(args.pixels,
                         [&]<int kPixels>(int64_t first) { multiply_lanewise_block<Isa, kPixels>(args, first); });
}

template <class Isa>
void spread(const SpreadArgs& given) {
  using Vec = typename Isa::Vec;
  constexpr int64_t kLanes = Isa::kLanes;
  const SpreadArgs args = given;
  typename Isa::Ints index;
  __builtin_memcpy(&index, args.index, sizeof index);
  const int32_t first = args.index[0], reach = args.index[kLanes - 1] - first;
  index -= first;
  if (reach + args.copies <= kLanes) {
    for (int64_t pixel = 0; pixel < args.pixels; ++pixel) {
      const Vec groups = Isa::load(args.from + pixel * args.from_step + first);
      float* to = args.to + pixel * args.to_step;
      typename Isa::Ints own = index;
      for (int64_t copy = 0; copy < args.copies; ++copy, own += 1)
        Isa::store(to + copy * kLanes, Isa::permute(groups, own));
    }
    return;
  }
  for (int64_t pixel = 0; pixel < args.pixels; ++pixel) {
    const float* from = args.from + pixel * args.from_step + first;
    float* to = args.to + pixel * args.to_step;
    for (int64_t copy = 0; copy < args.copies; ++copy) {
      Vec value = Isa::permute(Isa::load(from + copy), index);
      for (int32_t start = kLanes; start <= reach; start += kLanes)
        value = index >= start ? Isa::permute(Isa::load(from + copy + start), index) : value;
      Isa::store(to + copy * kLanes, value);
    }
  }
}

}  // namespace tilefold::cpu::kernels

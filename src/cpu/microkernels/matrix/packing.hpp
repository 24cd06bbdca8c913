// The PairKernels of a unit that multiplies bfloat16.
#pragma once

#include "cpu/microkernels/matrix/contract.hpp"
#include "cpu/microkernels/vector.hpp"

namespace tilefold::cpu::matrix::kernels {

template <class Unit>
void pair(const PairArgs& given) {
  using Isa = typename Unit::Isa;
  using Bits = typename Isa::Bits;
  constexpr int64_t kStep = Unit::kStepWords, kTogether = Unit::kColumnWords;
  const PairArgs args = given;
  typename Isa::Ints lane{};
  TILEFOLD_UNROLL
  for (int i = 0; i < Isa::kLanes; ++i) lane[i] = i;
  for (int64_t j = 0; j < args.columns; j += Isa::kLanes) {
    const auto wanted = Isa::template as<Bits>(lane < static_cast<int32_t>(args.columns - j));
    for (int64_t in = 0; in < args.ins; in += 2) {
      const int64_t word = args.first_word + in / 2, odd_step = in + 1 < args.ins ? args.in_step : 0;
      const int64_t row = (word / kStep * args.panel_taps + args.first_tap) * kStep + word % kStep;
      const Bits kept = odd_step != 0 ? wanted : wanted & 0xffffU;
      const float* from = args.from + in * args.in_step + j;
      uint32_t* to =
          args.panel + (row - row % kTogether) * args.width + (args.first_column + j) * kTogether + row % kTogether;
      for (int64_t tap = 0; tap < args.taps; ++tap, from += args.tap_step, to += kStep * args.width) {
        const Bits words = (Isa::template fetch<Bits>(from) >> 16 | Isa::template fetch<Bits>(from + odd_step)) & kept;
        kTogether == 1 ? Isa::put(to, words) : Isa::scatter(to, kTogether, words, Isa::kLanes);
      }
    }
  }
}

template <class Unit>
void peaks(const uint32_t* panel, int64_t depth, int64_t width, uint16_t* to) {
  using Isa = typename Unit::Isa;
  using Shorts = typename Isa::Shorts;
  constexpr int64_t kTogether = Unit::kColumnWords;
  for (int64_t first = 0; first < width * kTogether; first += Isa::kLanes) {
    Shorts largest{};
    for (int64_t k = 0; k < depth; k += kTogether) {
      const Shorts magnitudes = Isa::template fetch<Shorts>(panel + k * width + first) & 0x7fff;
      largest = magnitudes > largest ? magnitudes : largest;
    }
    for (int i = 0; i < 2 * Isa::kLanes; ++i) {
      uint16_t& peak = to[(first + i / 2) / kTogether];
      if (i % (2 * kTogether) == 0 || largest[i] > peak) peak = largest[i];
    }
  }
}

template <class Unit>
void scale(uint32_t* panel, int64_t depth, int64_t width, const float* factors) {
  using Isa = typename Unit::Isa;
  using Vec = typename Isa::Vec;
  using Bits = typename Isa::Bits;
  constexpr int64_t kTogether = Unit::kColumnWords;
  for (int64_t first = 0; first < width * kTogether; first += Isa::kLanes) {
    Vec factor{};
    for (int i = 0; i < Isa::kLanes; ++i) factor[i] = factors[(first + i) / kTogether];
    const auto times = [&](Bits upper) { return Isa::template as<Bits>(Isa::template as<Vec>(upper) * factor) >> 16; };
    for (int64_t k = 0; k < depth; k += kTogether) {
      const auto words = Isa::template fetch<Bits>(panel + k * width + first);
      Isa::put(panel + k * width + first, times(words << 16) | times(words & 0xffff0000U) << 16);
    }
  }
}

template <class Unit>
constexpr PairKernels kPairKernels{pair<Unit>, peaks<Unit>, scale<Unit>};

}  // namespace tilefold::cpu::matrix::kernels

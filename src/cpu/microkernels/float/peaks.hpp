// The sizes of values, from which Winograd's algorithm tells where its rounding errors would be too large.
#pragma once

#include "cpu/microkernels/vector.hpp"

namespace tilefold::cpu::kernels {

template <class Ints>
TILEFOLD_INLINE Ints larger(Ints a, Ints b) {
  return a > b ? a : b;
}

template <class Isa>
TILEFOLD_INLINE typename Isa::Ints peak_of(typename Isa::Vec value) {
  return Isa::template as<typename Isa::Ints>(value) & 0x7fffffff;
}

/// Raises `count` peaks to these, times a scale.
template <class Isa>
TILEFOLD_INLINE void raise_peaks(Peak* to, typename Isa::Ints peaks, float scale, int64_t count) {
  using Ints = typename Isa::Ints;
  if (scale != 1) peaks = peak_of<Isa>(Isa::template as<typename Isa::Vec>(peaks) * scale);
  Ints lane{};
  TILEFOLD_UNROLL
  for (int i = 0; i < Isa::kLanes; ++i) lane[i] = i;
  const auto wanted = lane < static_cast<int32_t>(Isa::least(count, Isa::kLanes));
  Isa::put(to, larger(Isa::template fetch<Ints>(to), wanted ? peaks : Ints{}));
}

/// Joins two measures: peaks, or the bits of sums of squares.
template <class Isa, bool kSquares>
TILEFOLD_INLINE typename Isa::Ints join(typename Isa::Ints a, typename Isa::Ints b) {
  using Vec = typename Isa::Vec;
  if constexpr (!kSquares) return larger(a, b);
  return Isa::template as<typename Isa::Ints>(Isa::template as<Vec>(a) + Isa::template as<Vec>(b));
}

/// Joins the lanes of `rows[i]` in lane i of `rows[0]`, by the steps of a transposition.
template <class Isa, bool kSquares, int kBlock, int... kLane>
TILEFOLD_INLINE void fold_rows(typename Isa::Ints* rows, std::integer_sequence<int, kLane...> lanes) {
  constexpr int kLanes = Isa::kLanes;
  TILEFOLD_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    const auto a = rows[i], b = rows[i + kBlock];
    rows[i] = join<Isa, kSquares>(
        __builtin_shufflevector(a, b, ((kLane & kBlock) != 0 ? kLanes + kLane - kBlock : kLane)...),
        __builtin_shufflevector(a, b, ((kLane & kBlock) != 0 ? kLanes + kLane : kLane + kBlock)...));
  }
  if constexpr (kBlock > 1) fold_rows<Isa, kSquares, kBlock / 2>(rows, lanes);
}

template <class Isa, bool kSquares, bool kColumns>
void measure_rows(const PeakArgs& given) {
  using Ints = typename Isa::Ints;
  using Vec = typename Isa::Vec;
  constexpr int kLanes = Isa::kLanes;
  const PeakArgs args = given;
  const int64_t rest = args.columns % kLanes, whole = args.columns - rest;
  for (int64_t row = 0; row < args.rows; row += kLanes) {
    const int64_t height = args.rows - row;
    Ints measures[kLanes];
    TILEFOLD_UNROLL
    for (int i = 0; i < kLanes; ++i) measures[i] = Ints{};
    const auto take = [&](const float* from, int64_t j, auto read) __attribute__((always_inline)) {
      Ints column{};
      TILEFOLD_UNROLL
      for (int i = 0; i < kLanes; ++i, from += args.step) {
        if (i >= height) break;
        __asm__("" : "+r"(from));  // one moving pointer, rather than a register for each multiple of the step
        const Vec value = read(from);
        measures[i] = kSquares ? Isa::template as<Ints>(Isa::fma(value, value, Isa::template as<Vec>(measures[i])))
                               : larger(measures[i], peak_of<Isa>(value));
        if constexpr (kColumns) column = larger(column, peak_of<Isa>(value));
      }
      if constexpr (kColumns) raise_peaks<Isa>(args.column_peaks + j, column, args.scale, args.columns - j);
    };
    for (int64_t block = 0; block < args.blocks; ++block) {
      const float* from = args.from + row * args.step + block * args.block_step;
      for (int64_t j = 0; j < whole; j += kLanes) take(from + j, j, [](const float* at) { return Isa::load(at); });
      if (rest > 0) take(from + whole, whole, [rest](const float* at) { return Isa::load_first(at, rest); });
    }
    fold_rows<Isa, kSquares, kLanes / 2>(measures, std::make_integer_sequence<int, kLanes>());
    Peak* to = args.peaks + row;
    if constexpr (kSquares) {
      Isa::put(to, join<Isa, true>(Isa::template fetch<Ints>(to), measures[0]));
    } else {
      raise_peaks<Isa>(to, measures[0], args.scale, height);
    }
  }
}

template <class Isa>
void row_peaks(const PeakArgs& args) {
  args.column_peaks != nullptr ? measure_rows<Isa, false, true>(args) : measure_rows<Isa, false, false>(args);
}

template <class Isa>
void window_peaks(const WindowPeakArgs& given) {
  using Ints = typename Isa::Ints;
  const WindowPeakArgs args = given;
  for (int64_t i = 0; i < args.length; i += Isa::kLanes) {
    Ints peaks{};
    for (int64_t k = 0; k < args.taps; ++k)
      peaks = larger(peaks, Isa::template fetch<Ints>(args.from + args.offsets[k] + i));
    Isa::put(args.highest + i, larger(Isa::template fetch<Ints>(args.highest + i), peaks));
    if (args.lowest == nullptr) continue;
    const auto lowest = Isa::template fetch<Ints>(args.lowest + i);
    Isa::put(args.lowest + i, lowest < peaks ? lowest : peaks);
  }
}

template <class Isa>
void tally(const TallyArgs& given) {
  using Vec = typename Isa::Vec;
  const TallyArgs args = given;
  for (int64_t j = 0; j < args.columns; j += Isa::kLanes) {
    const auto row = [&](int64_t index) { return args.tally + index * args.columns + j; };
    Vec magnitudes = Isa::load(row(kMagnitudeRow)), largest = Isa::load(row(kLargestRow)),
        least = Isa::load(row(kLeastRow));
    for (int64_t tap = 0; tap < args.taps; ++tap) {
      Vec sum = Isa::load(row(kTapRows + 2 * tap)), squares = Isa::load(row(kTapRows + 2 * tap + 1));
      for (int64_t in = 0; in < args.ins; ++in) {
        const Vec weight = Isa::load(args.from + (in * args.taps + tap) * args.columns + j);
        const auto magnitude = Isa::template as<Vec>(peak_of<Isa>(weight));
        sum += weight;
        magnitudes += magnitude;
        squares = Isa::fma(weight, weight, squares);
        largest = Isa::at_least(largest, magnitude);
        least = Isa::at_most(least, weight);
      }
      Isa::store(row(kTapRows + 2 * tap), sum);
      Isa::store(row(kTapRows + 2 * tap + 1), squares);
    }
    Isa::store(row(kMagnitudeRow), magnitudes);
    Isa::store(row(kLargestRow), largest);
    Isa::store(row(kLeastRow), least);
  }
}

template <class Isa>
void survey(const SurveyArgs& given) {
  using Vec = typename Isa::Vec;
  const SurveyArgs args = given;
  for (int64_t j = 0; j < args.columns; j += Isa::kLanes) {
    const auto at = [&](int64_t tally, int64_t row) __attribute__((always_inline)) {
      return Isa::load(args.from + (tally * (kTapRows + 2 * args.taps) + row) * args.columns + j);
    };
    Vec magnitudes{}, squares{}, gained[kCorners]{}, tap_squares{}, largest{}, least{};
    for (int64_t i = 0; i < args.tallies; ++i) {
      magnitudes += at(i, kMagnitudeRow);
      largest = Isa::at_least(largest, at(i, kLargestRow));
      least = Isa::at_most(least, at(i, kLeastRow));
    }
    for (int64_t tap = 0; tap < args.taps; ++tap) {
      Vec sum{}, own_squares{};
      for (int64_t i = 0; i < args.tallies; ++i) {
        sum += at(i, kTapRows + 2 * tap);
        own_squares += at(i, kTapRows + 2 * tap + 1);
      }
      squares += own_squares;
      TILEFOLD_UNROLL
      for (int i = 0; i < kCorners; ++i) gained[i] += own_squares * args.gains[tap * kCorners + i];
      tap_squares = Isa::fma(sum, sum, tap_squares);
    }
    for (int i = 1; i < kCorners; ++i) gained[0] = Isa::at_least(gained[0], gained[i]);
    for (int i = 0; i < Isa::kLanes; ++i)
      args.filters[j + i] = {magnitudes[i], squares[i], gained[0][i], tap_squares[i], largest[i], least[i]};
  }
}

}  // namespace tilefold::cpu::kernels

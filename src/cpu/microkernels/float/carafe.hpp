// CARAFE's microkernels, with vectors along the channels. Four phases of a source pixel share each load of its window.
#pragma once

#include "cpu/microkernels/activations.hpp"

namespace tilefold::cpu::kernels {

/// kPhases phases of one source pixel.
template <class Isa, int kPhases>
struct PhaseBlock {
  TILEFOLD_INLINE PhaseBlock(const WindowArgs& args, int64_t pixel, int64_t& u, int64_t& v)
      : window(args.window + pixel * args.window_pixel) {
    TILEFOLD_UNROLL
    for (int i = 0; i < kPhases; ++i) {
      weights[i] = args.weights + pixel * args.weight_pixel + u * args.weight_phase_row + v * args.weight_phase;
      outputs[i] = args.outputs + pixel * args.output_pixel + u * args.output_phase_row + v * args.output_phase;
      if (++v == args.phase_columns) v = 0, ++u;
    }
  }

  const float* window;
  float* weights[kPhases];
  float* outputs[kPhases];
};

template <class Isa, class Visit>
TILEFOLD_INLINE void for_each_phase_block(const WindowArgs& args, Visit visit) {
  for (int64_t pixel = 0; pixel < args.pixels; ++pixel) {
    int64_t u = 0, v = 0, left = args.phase_rows * args.phase_columns;
    for (; left >= 4; left -= 4) visit(PhaseBlock<Isa, 4>(args, pixel, u, v));
    for (; left > 0; --left) visit(PhaseBlock<Isa, 1>(args, pixel, u, v));
  }
}

/// Far enough to hide a miss behind the products of the pixels between, and near enough to stay in the first cache.
constexpr int64_t kPixelsAhead = 2;

template <class Isa, int kVectors, int kForWriting>
TILEFOLD_INLINE void prefetch(const float* at) {
  TILEFOLD_UNROLL
  for (int i = 0; i < kVectors * Isa::kLanes; i += kLineFloats) __builtin_prefetch(at + i, kForWriting);
}

/// kVectors vectors from channel c on or, with kPartial, the channels that are left.
template <class Isa, int kVectors, bool kPartial, int kPhases>
TILEFOLD_INLINE void blend_vectors(const WindowArgs& args, const PhaseBlock<Isa, kPhases>& block, int64_t c) {
  using Vec = typename Isa::Vec;
  const auto read = [&](const float* from) __attribute__((always_inline)) {
    return kPartial ? Isa::load_first(from, args.channels - c) : Isa::load(from);
  };
  Vec sums[kPhases * kVectors];
  TILEFOLD_UNROLL
  for (int i = 0; i < kPhases * kVectors; ++i) sums[i] = Vec{};
  for (int64_t a = 0; a < args.rows; ++a) {
    const float* from = block.window + a * args.window_row + c;
    int64_t tap = a * args.weight_row;
    // What a later pixel will need is asked for a little at a time: a column of its window, and its outputs.
    prefetch<Isa, kVectors, 0>(from + (args.columns - 1 + kPixelsAhead) * args.window_pixel);
    if (a < kPhases) prefetch<Isa, kVectors, 1>(block.outputs[a] + kPixelsAhead * args.output_pixel + c);
    for (int64_t b = 0; b < args.columns; ++b, from += args.window_pixel, tap += args.weight_column) {
      Vec values[kVectors];
      TILEFOLD_UNROLL
      for (int i = 0; i < kVectors; ++i) values[i] = read(from + i * Isa::kLanes);
      TILEFOLD_UNROLL
      for (int phase = 0; phase < kPhases; ++phase) {
        const Vec weight = Isa::broadcast(block.weights[phase][tap]);
        TILEFOLD_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          sums[phase * kVectors + i] = Isa::fma(weight, values[i], sums[phase * kVectors + i]);
        }
      }
    }
  }
  TILEFOLD_UNROLL
  for (int i = 0; i < kPhases * kVectors; ++i) {
    float* to = block.outputs[i / kVectors] + c + i % kVectors * Isa::kLanes;
    if (args.accumulate) sums[i] += read(to);  // last, so that a long sum is a sum of short ones
    kPartial ? Isa::store_first(to, sums[i], args.channels - c) : Isa::store(to, sums[i]);
  }
}

template <class Isa, int kPhases>
TILEFOLD_INLINE void blend_block(const WindowArgs& args, const PhaseBlock<Isa, kPhases>& block) {
  constexpr int64_t kLanes = Isa::kLanes;
  constexpr int kWidest = kPhases == 1 ? 8 : Isa::kRegisters >= 32 ? 4 : 2;
  int64_t c = 0;
  for (; c + kWidest * kLanes <= args.channels; c += kWidest * kLanes)
    blend_vectors<Isa, kWidest, false>(args, block, c);
  if (kWidest > 4 && c + 4 * kLanes <= args.channels) blend_vectors<Isa, 4, false>(args, block, c), c += 4 * kLanes;
  for (; c + kLanes <= args.channels; c += kLanes) blend_vectors<Isa, 1, false>(args, block, c);
  if (c < args.channels) blend_vectors<Isa, 1, true>(args, block, c);
}

template <class Isa>
void blend(const WindowArgs& given) {
  const WindowArgs args = given;
  for_each_phase_block<Isa>(
      args, [&](const auto& block) __attribute__((always_inline)) { blend_block(args, block); });
}

template <int kDistance, class Vec, int... kLane>
TILEFOLD_INLINE Vec swap_lanes(Vec value, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(value, value, (kLane ^ kDistance)...);
}

/// The sum or the largest of the lanes, in every lane.
template <class Isa, bool kLargest, int kDistance = Isa::kLanes / 2>
TILEFOLD_INLINE typename Isa::Vec across_lanes(typename Isa::Vec value) {
  const auto other = swap_lanes<kDistance>(value, std::make_integer_sequence<int, Isa::kLanes>());
  value = kLargest ? Isa::at_least(value, other) : value + other;
  if constexpr (kDistance > 1) return across_lanes<Isa, kLargest, kDistance / 2>(value);
  return value;
}

template <class Isa, int kPhases>
TILEFOLD_INLINE void correlate_block(const WindowArgs& args, const PhaseBlock<Isa, kPhases>& block) {
  using Vec = typename Isa::Vec;
  const int64_t rest = args.channels % Isa::kLanes, whole = args.channels - rest;
  for (int64_t a = 0; a < args.rows; ++a) {
    for (int64_t b = 0; b < args.columns; ++b) {
      const float* from = block.window + a * args.window_row + b * args.window_pixel;
      Vec sums[kPhases] = {};
      for (int64_t c = 0; c < whole; c += Isa::kLanes) {
        const Vec value = Isa::load(from + c);
        TILEFOLD_UNROLL
        for (int i = 0; i < kPhases; ++i) sums[i] = Isa::fma(value, Isa::load(block.outputs[i] + c), sums[i]);
      }
      TILEFOLD_UNROLL
      for (int i = 0; i < kPhases; ++i) {
        if (rest > 0) sums[i] += Isa::load_first(from + whole, rest) * Isa::load_first(block.outputs[i] + whole, rest);
        block.weights[i][a * args.weight_row + b * args.weight_column] += across_lanes<Isa, false>(sums[i])[0];
      }
    }
  }
}

template <class Isa>
void correlate(const WindowArgs& given) {
  const WindowArgs args = given;
  for_each_phase_block<Isa>(
      args, [&](const auto& block) __attribute__((always_inline)) { correlate_block(args, block); });
}

/// Reads up to a vector past the last row.
template <class Isa>
void softmax(float* rows, int64_t count, int64_t length) {
  using Vec = typename Isa::Vec;
  constexpr int64_t kLanes = Isa::kLanes;
  const int64_t last = (length - 1) / kLanes * kLanes;
  Vec lane{};
  for (int i = 0; i < kLanes; ++i) lane[i] = static_cast<float>(i);
  const auto used = lane < static_cast<float>(length - last);
  const auto read_end = [&](const float* row) __attribute__((always_inline)) {
    return used ? Isa::load(row + last) : Isa::broadcast(-__builtin_inff());
  };
  for (float* row = rows; row < rows + count * length; row += length) {
    Vec end = read_end(row), largest = end;
    for (int64_t i = 0; i < last; i += kLanes) largest = Isa::at_least(largest, Isa::load(row + i));
    largest = across_lanes<Isa, true>(largest);
    Vec total = end = Activator<Isa>::exp_of_minus(largest - end);
    for (int64_t i = 0; i < last; i += kLanes) {
      const Vec power = Activator<Isa>::exp_of_minus(largest - Isa::load(row + i));
      Isa::store(row + i, power);
      total += power;
    }
    const Vec scale = 1 / across_lanes<Isa, false>(total);
    for (int64_t i = 0; i < last; i += kLanes) Isa::store(row + i, Isa::load(row + i) * scale);
    Isa::store_first(row + last, end * scale, length - last);
  }
}

}  // namespace tilefold::cpu::kernels

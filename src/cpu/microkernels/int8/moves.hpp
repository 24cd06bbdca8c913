// Bytes on their way into a tile, and sums on their way out.
#pragma once

#include "cpu/microkernels/int8/vector.hpp"

namespace tilefold::cpu::int8::kernels {

/// In the widest pieces that fit. The last one overlaps the one before it.
template <class Isa, int kBytes = Isa::kLanes* kWordBytes>
void copy_rows(const uint8_t* from, int64_t from_step, uint8_t* to, int64_t to_step, int64_t rows, int64_t length,
               uint8_t flip) {
  using Piece = typename VectorOf<uint8_t, kBytes>::Type;
  if constexpr (kBytes > 1) {
    if (length < kBytes) return copy_rows<Isa, kBytes / 2>(from, from_step, to, to_step, rows, length, flip);
  }
  const int64_t last = length - kBytes;
  for (int64_t row = 0; row < rows; ++row, from += from_step, to += to_step) {
    for (int64_t i = 0; i < last; i += kBytes) Isa::put(to + i, Isa::template fetch<Piece>(from + i) ^ flip);
    Isa::put(to + last, Isa::template fetch<Piece>(from + last) ^ flip);
  }
}

constexpr int kSquare = 16;

/// Four rounds of interleaving transpose a square of bytes.
template <class Isa, int... kLane>
void transpose_square(const uint8_t* from, int64_t from_step, uint8_t* to, int64_t to_step, uint8_t flip,
                      std::integer_sequence<int, kLane...> /*lanes*/) {
  using Line = typename VectorOf<uint8_t, kSquare>::Type;
  Line lines[2][kSquare];
  TILEFOLD_UNROLL
  for (int i = 0; i < kSquare; ++i) lines[0][i] = Isa::template fetch<Line>(from + i * from_step);
  TILEFOLD_UNROLL
  for (int round = 0; round < 4; ++round) {
    TILEFOLD_UNROLL
    for (int64_t i = 0; i < kSquare / 2; ++i) {
      const Line a = lines[round % 2][i], b = lines[round % 2][i + kSquare / 2];
      lines[1 - round % 2][2 * i] = __builtin_shufflevector(a, b, (kLane / 2 + kLane % 2 * kSquare)...);
      lines[1 - round % 2][2 * i + 1] =
          __builtin_shufflevector(a, b, (kSquare / 2 + kLane / 2 + kLane % 2 * kSquare)...);
    }
  }
  TILEFOLD_UNROLL
  for (int i = 0; i < kSquare; ++i) Isa::put(to + i * to_step, lines[0][i] ^ flip);
}

template <class Isa>
void copy(const CopyArgs& given) {
  const CopyArgs args = given;
  const Steps from = args.from_steps, to = args.to_steps;
  if ((from.channel == 1 && to.channel == 1) || args.channels == 1) {
    const int64_t run = from.pixel == args.channels && to.pixel == args.channels ? args.pixels : 1;
    return copy_rows<Isa>(args.from, from.pixel, args.to, to.pixel, args.pixels / run, args.channels * run, args.flip);
  }
  const bool gathers = from.pixel == 1 && to.channel == 1, scatters = from.channel == 1 && to.pixel == 1;
  if ((gathers || scatters) && args.pixels >= kSquare && args.channels >= kSquare) {
    for (int64_t j = 0; j < args.channels; j += kSquare) {
      for (int64_t i = 0; i < args.pixels; i += kSquare) {
        const int64_t pixel = Isa::least(i, args.pixels - kSquare), channel = Isa::least(j, args.channels - kSquare);
        transpose_square<Isa>(args.from + pixel * from.pixel + channel * from.channel,
                              gathers ? from.channel : from.pixel, args.to + pixel * to.pixel + channel * to.channel,
                              gathers ? to.pixel : to.channel, args.flip, std::make_integer_sequence<int, kSquare>());
      }
    }
    return;
  }
  for (int64_t j = 0; j < args.channels; ++j) {
    for (int64_t i = 0; i < args.pixels; ++i)
      args.to[i * to.pixel + j * to.channel] = args.from[i * from.pixel + j * from.channel] ^ args.flip;
  }
}

template <class Isa>
void widen(const uint8_t* from, int64_t count, int32_t zero_point, char* to) {
  for (int64_t i = 0; i < count; i += 2 * Isa::kLanes)
    Isa::put(to + 2 * i, Isa::load_shorts(from + i) - static_cast<uint16_t>(zero_point));
}

/// From the last pixel back, so that each word is the one after it, shifted.
template <class Isa, bool kWide, bool kSpreads>
TILEFOLD_INLINE void roll_as(const RollArgs args) {
  using Bits = typename Isa::Bits;
  const auto index = kSpreads ? Isa::template fetch<typename Isa::Ints>(args.index) : typename Isa::Ints{};
  Bits words{};
  for (int64_t i = args.pixels - 1; i >= 0; --i) {
    Bits next = Isa::load_bytes(args.from + i * args.from_step);
    if (kSpreads) next = Isa::template as<Bits>(Isa::permute(Isa::template as<typename Isa::Vec>(next), index));
    words = kWide ? words << 16 | ((next - static_cast<uint32_t>(args.zero_point)) & 0xffff) : words << 8 | next;
    Isa::put(args.to + i * sizeof(Bits), words);
  }
}

template <class Isa, bool kWide>
void roll(const RollArgs& args) {
  args.index != nullptr ? roll_as<Isa, kWide, true>(args) : roll_as<Isa, kWide, false>(args);
}

/// Calls `put(offset in the destination, channel, sums * multipliers, count)` for each vector.
template <class Isa, class Put>
TILEFOLD_INLINE void for_each_scaled(const ScaleArgs& args, Put put) {
  const int64_t advance = Isa::kLanes % args.period;
  for (int64_t row = 0; row < args.rows; ++row) {
    for (int64_t i = 0, channel = 0; i < args.length; i += Isa::kLanes) {
      const auto sums = Isa::template fetch<typename Isa::Bits>(args.sums + row * args.sums_step + i);
      put(row * args.to_step + i, channel, Isa::to_float(sums) * Isa::load(args.multipliers + channel),
          args.length - i);
      channel += advance;
      if (channel >= args.period) channel -= args.period;
    }
  }
}

template <class Isa>
void scale(const ScaleArgs& given) {
  using Vec = typename Isa::Vec;
  const ScaleArgs args = given;
  if (args.bias != nullptr) {
    return for_each_scaled<Isa>(
        args, [&](int64_t at, int64_t channel, Vec value, int64_t) __attribute__((always_inline)) {
          Isa::store(static_cast<float*>(args.to) + at, value + Isa::load(args.bias + channel));
        });
  }
  const Vec low = Isa::broadcast(args.levels.low), high = Isa::broadcast(args.levels.high);
  for_each_scaled<Isa>(
      args, [&](int64_t at, int64_t, Vec value, int64_t left) __attribute__((always_inline)) {
        value = Isa::within(value, low, high);
        const auto levels =
            (args.rounding == Rounding::half_even ? Isa::round_half_even(value) : Isa::round_half_away(value)) +
            static_cast<uint32_t>(args.levels.zero_point);
        uint8_t* to = static_cast<uint8_t*>(args.to) + at;
        left >= Isa::kLanes ? Isa::store_bytes(to, levels) : Isa::store_first_bytes(to, levels, left);
      });
}

}  // namespace tilefold::cpu::int8::kernels

// Winograd's transforms along one axis, with vectors along the channels. The matrices are constants, so zeros cost
// nothing and ones no multiplication.
#pragma once

#include "cpu/conv/winograd/matrices.hpp"
#include "cpu/microkernels/vector.hpp"

namespace tilefold::cpu::kernels {

/// What a sweep does beyond the matrix.
enum class Extra { none, absent_inputs, finish };

/// Calls `body(from, to)` to turn kIn vectors into kOut, at every offset.
template <class Isa, int kIn, int kOut, Extra kExtra, class Body>
TILEFOLD_INLINE void sweep(const TransformArgs& args, Body body) {
  using Vec = typename Isa::Vec;
  const float* from[kIn];
  float* to[kOut];
  TILEFOLD_UNROLL
  for (int p = 0; p < kIn; ++p) from[p] = args.from[p];
  TILEFOLD_UNROLL
  for (int p = 0; p < kOut; ++p) to[p] = args.to[p];
  const Vec low = Isa::broadcast(args.bounds.low), high = Isa::broadcast(args.bounds.high);
  const int64_t floats = args.floats;
  const unsigned absent = args.absent;
  for (int64_t i = 0; i < args.outer.count; ++i) {
    for (int64_t j = 0; j < args.inner.count; ++j) {
      int64_t from_at = i * args.outer.from_step + j * args.inner.from_step;
      int64_t to_at = i * args.outer.to_step + j * args.inner.to_step;
      for (int64_t k = 0; k < floats; k += Isa::kLanes, from_at += Isa::kLanes, to_at += Isa::kLanes) {
        Vec in[kIn], out[kOut];
        __asm__("" : "+r"(from_at), "+r"(to_at));  // two offsets, rather than sixteen pointers to move
        TILEFOLD_UNROLL
        for (int p = 0; p < kIn; ++p) {
          const bool zero = kExtra == Extra::absent_inputs && (absent >> p & 1) != 0;
          in[p] = zero ? Vec{} : Isa::in_register(Isa::load(from[p] + from_at));
        }
        body(in, out);
        if constexpr (kExtra == Extra::finish) {
          const Vec bias = Isa::load(args.bias + k);
          TILEFOLD_UNROLL
          for (int p = 0; p < kOut; ++p) out[p] = Isa::within(out[p] + bias, low, high);
          if (k + Isa::kLanes > floats) {
            TILEFOLD_UNROLL
            for (int p = 0; p < kOut; ++p) Isa::store_first(to[p] + to_at, out[p], floats - k);
            break;
          }
        }
        TILEFOLD_UNROLL
        for (int p = 0; p < kOut; ++p) Isa::store(to[p] + to_at, out[p]);
      }
    }
  }
}

/// A sweep with kExtra if `wanted`, and else a plain one.
template <class Isa, int kIn, int kOut, Extra kExtra, class Body>
TILEFOLD_INLINE void sweep(const TransformArgs& args, bool wanted, Body body) {
  if (kExtra != Extra::none && wanted) return sweep<Isa, kIn, kOut, kExtra>(args, body);
  sweep<Isa, kIn, kOut, Extra::none>(args, body);
}

/// The sum of row[j] * values[j] over j = last, last - step, ... down to 0.
template <class Isa>
TILEFOLD_INLINE typename Isa::Vec weighted_sum(const double* row, const typename Isa::Vec* values, int last, int step) {
  typename Isa::Vec sum{};
  bool started = false;
  TILEFOLD_UNROLL
  for (int i = 0; i < kMostPoints; ++i) {
    const int j = last - i * step;
    if (j < 0 || row[j] == 0) continue;
    const auto factor = static_cast<float>(row[j]);
    if (!started) {
      sum = factor == 1 ? values[j] : values[j] * factor;
    } else {
      sum = factor == 1    ? sum + values[j]
            : factor == -1 ? sum - values[j]
                           : Isa::fma(values[j], Isa::broadcast(factor), sum);
    }
    started = true;
  }
  return sum;
}

template <int kPoints, int kTaps>
constexpr winograd::Matrix matrix_to_points() {
  return kTaps == 0 ? winograd::input_matrix(kPoints) : winograd::weight_matrix(kPoints, kTaps);
}

/// The input transform if kTaps is 0, else the weight transform. The second row of each pair differs from the first
/// only in the sign of every other entry.
template <class Isa, int kPoints, int kTaps>
void to_points(const TransformArgs& args) {
  static constexpr winograd::Matrix kMatrix = matrix_to_points<kPoints, kTaps>();
  static constexpr int kIn = kMatrix.columns, kPaired = 2 * winograd::pair_count(kPoints);
  static constexpr int kLast = kTaps == 0 ? kPoints - 2 : kTaps - 1;
  // The column whose entry is the same in both rows of a pair.
  static constexpr int kSame = kMatrix.at[0][kLast] * kMatrix.at[1][kLast] > 0 ? kLast : kLast - 1;
  sweep<Isa, kIn, kPoints, kTaps == 0 ? Extra::absent_inputs : Extra::none>(
      args, args.absent != 0, [](const auto* in, auto* out) __attribute__((always_inline)) {
        TILEFOLD_UNROLL
        for (int p = 0; p < kPaired; p += 2) {
          const auto same = weighted_sum<Isa>(kMatrix.at[p], in, kSame, 2);
          const auto opposite = weighted_sum<Isa>(kMatrix.at[p], in, 2 * kLast - 1 - kSame, 2);
          out[p] = same + opposite;
          out[p + 1] = same - opposite;
        }
        TILEFOLD_UNROLL
        for (int p = kPaired; p < kPoints; ++p) out[p] = weighted_sum<Isa>(kMatrix.at[p], in, kIn - 1, 1);
      });
}

template <class Isa, int kPoints, int kOutputs>
void from_points(const TransformArgs& args) {
  constexpr int kPaired = 2 * winograd::pair_count(kPoints);
  sweep<Isa, kPoints, kOutputs, Extra::finish>(
      args, args.bias != nullptr, [](auto* in, auto* out) __attribute__((always_inline)) {
        static constexpr winograd::Matrix kMatrix = winograd::paired_output_matrix(kPoints, kOutputs);
        TILEFOLD_UNROLL
        for (int p = 0; p < kPaired; p += 2) {
          const auto difference = in[p] - in[p + 1];
          in[p] += in[p + 1];
          in[p + 1] = difference;
        }
        TILEFOLD_UNROLL
        for (int i = 0; i < kOutputs; ++i) out[i] = weighted_sum<Isa>(kMatrix.at[i], in, kPoints - 1, 1);
      });
}

/// Copies each of kIn vectors, or the only one, to kOut.
template <class Isa, int kIn, int kOut>
void repeat(const TransformArgs& args) {
  sweep<Isa, kIn, kOut, Extra::finish>(
      args, args.bias != nullptr, [](const auto* in, auto* out) __attribute__((always_inline)) {
        TILEFOLD_UNROLL
        for (int p = 0; p < kOut; ++p) out[p] = in[p % kIn];
      });
}

template <class Isa, int kOutputs = kMostOutputs, int kTaps = kMostTaps>
Transforms find_transforms(int outputs, int taps) {
  constexpr int kPoints = kOutputs + kTaps - 1;
  if constexpr (kOutputs > 1 && kTaps == kMostTaps) {
    if (outputs < kOutputs) return find_transforms<Isa, kOutputs - 1>(outputs, taps);
  }
  if constexpr (kTaps == 1) {
    return {repeat<Isa, kOutputs, kOutputs>, repeat<Isa, 1, kOutputs>, repeat<Isa, kOutputs, kOutputs>};
  } else {
    if constexpr (kOutputs > 1 && kPoints <= kMostPoints) {
      if (taps == kTaps)
        return {to_points<Isa, kPoints, 0>, to_points<Isa, kPoints, kTaps>, from_points<Isa, kPoints, kOutputs>};
    }
    return find_transforms<Isa, kOutputs, kTaps - 1>(outputs, taps);
  }
}

}  // namespace tilefold::cpu::kernels

// CARAFE one element at a time, straight from global memory, with 64-bit offsets and with sums in double.
// Constants: K, S, LOGITS.
#pragma once

#include "cuda/carafe/carafe_arguments.hpp"
#include "cuda/device/real.cuh"

constexpr int TAPS = K * K, RADIUS = K / 2;

DEV i64 offset_in(const CarafeTensor& t, i64 n, i64 c, i64 y, i64 x) { return n * t.n + c * t.c + y * t.y + x * t.x; }

// Takes an address in shared memory too.
DEV Real read(const void* base, i64 at) { return load_real(TYPE, base, at); }

DEV void write(void* base, i64 at, Real value) {
  if constexpr (SIZE == 2) {
    static_cast<u16*>(base)[at] = narrow_pair<(TYPE == kFloat16 ? kFloat16 : kBFloat16), false>(value, value);
  } else {
    static_cast<Real*>(base)[at] = value;
  }
}

// Where output pixel (p, q) has its weight or logit for a tap.
DEV i64 tap_offset(const CarafeTensor& mask, int n, int group, int tap, int p, int q) {
  const i64 channel = i64(group) * TAPS + tap;
  if constexpr (LOGITS) return offset_in(mask, n, (channel * S + p % S) * S + q % S, p / S, q / S);
  return offset_in(mask, n, channel, p, q);
}

// One output pixel's weights for one group.
class PixelWeights {
 public:
  DEV PixelWeights(const CarafeTensor& mask, int n, int group, int p, int q)
      : first(advance(mask.data, tap_offset(mask, n, group, 0, p, q))), step(mask.c * (LOGITS ? i64(S) * S : 1)) {
    if constexpr (LOGITS) {
      double sum = 0;
      largest = stored(0);
#pragma unroll 1
      for (int tap = 1; tap < TAPS; ++tap) largest = max(largest, stored(tap));
#pragma unroll 1
      for (int tap = 0; tap < TAPS; ++tap) sum += exp(stored(tap) - largest);
      total = sum;
    }
  }

  DEV Real operator()(int tap) const { return LOGITS ? exp(stored(tap) - largest) / total : stored(tap); }

 private:
  DEV Real stored(int tap) const { return read(first, tap * step); }

  const char* first;
  i64 step;
  Real largest = 0, total = 0;
};

DEV Real exact_output(const CarafeArguments& a, int n, int c, int p, int q) {
  const PixelWeights weight(a.mask, n, c / a.channels, p, q);
  double sum = 0;
#pragma unroll 1
  for (int tap = 0; tap < TAPS; ++tap) {
    const int i = p / S + tap / K - RADIUS, j = q / S + tap % K - RADIUS;
    if (within(i, a.height) && within(j, a.width)) sum += weight(tap) * read(a.x.data, offset_in(a.x, n, c, i, j));
  }
  return sum;
}

DEV Real exact_input_gradient(const CarafeArguments& a, int n, int c, int i, int j) {
  double sum = 0;
#pragma unroll 1
  for (int tap = 0; tap < TAPS; ++tap) {
    const int row = i - tap / K + RADIUS, column = j - tap % K + RADIUS;
    if (!within(row, a.height) || !within(column, a.width)) continue;
#pragma unroll 1
    for (i64 phase = 0; phase < i64(S) * S; ++phase) {
      const int p = row * S + phase / S, q = column * S + phase % S;
      sum += PixelWeights(a.mask, n, c / a.channels, p, q)(tap) * read(a.y.data, offset_in(a.y, n, c, p, q));
    }
  }
  return sum;
}

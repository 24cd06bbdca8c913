// CARAFE's products in fp32 on CUDA cores, behind the interface of carafe_mma.cuh.
// Four threads share a pixel of the patch. They split its channels or, for the mask gradient, its taps.
#pragma once

#include "cuda/carafe/carafe_tiles.cuh"

constexpr int OWN_UNITS = UNITS / 4;

DEV int own_pixel() { return Patch::lane() % 8; }
DEV int own_quarter() { return Patch::lane() / 8; }

// Bytes into a halo tile.
DEV int window_place(int a, int b) {
  return ((Patch::row(own_pixel()) + a) * HALO_W + Patch::column(own_pixel()) + b) * PITCH;
}

template <int COUNT>
struct Sums {
  float values[COUNT][OWN_UNITS][PER_UNIT] = {};

  DEV bool put(u32 tile) const {
    float total = 0;
#pragma unroll
    for (int v = 0; v < COUNT; ++v) {
#pragma unroll
      for (int i = 0; i < OWN_UNITS; ++i) {
        store_shared(tile + Patch::place<COUNT>(own_pixel(), v) + (i * 4 + own_quarter()) * 16,
                     narrow<TYPE>(values[v][i]));
#pragma unroll
        for (const float value : values[v][i]) total += value;
      }
    }
    return total != total;
  }
};

class Weights {
 public:
  DEV explicit Weights(const char* mask)
      : own(advance(mask, Mask::index(Patch::row(own_pixel()), Patch::column(own_pixel()), 0, 0))) {}

  template <int FIRST, int COUNT>
  DEV void apply(u32 halo, Sums<COUNT>& sums) const {
#pragma unroll 1
    for (int a = 0; a < K; ++a) {
#pragma unroll
      for (int b = 0; b < K; ++b) {
        const int at = PASS == kForward ? a * K + b : Mask::index(a, b, 0, 0) + TAPS - 1 - (a * K + b);
        Bits<16> units[OWN_UNITS];
#pragma unroll
        for (int i = 0; i < OWN_UNITS; ++i) {
          units[i] = load_shared(halo + window_place(a, b) + (i * 4 + own_quarter()) * 16);
        }
#pragma unroll
        for (int v = 0; v < COUNT; ++v) {
          const float weight = read(own, at + Mask::index(0, 0, (FIRST + v) / S, (FIRST + v) % S));
#pragma unroll
          for (int e = 0; e < OWN_UNITS * PER_UNIT; ++e) {
            sums.values[v][e / PER_UNIT][e % PER_UNIT] += weight * widen<TYPE>(units[e / PER_UNIT], e % PER_UNIT);
          }
        }
      }
    }
  }

 private:
  const char* own;
};

class MaskSums {
  static constexpr int OWN_TAPS = (TAPS + 3) / 4, PHASES = PHASE_ROWS * S;

 public:
  DEV void add(u32 halo, u32 dy) {
#pragma unroll 1
    for (int unit = 0; unit < UNITS; ++unit) {
      Bits<16> pixels[PHASES];
#pragma unroll
      for (int phase = 0; phase < PHASES; ++phase) {
        pixels[phase] = load_shared(dy + phase / S * TILE_H * TILE_W * S * PITCH +
                                    Patch::place<S>(own_pixel(), phase % S) + unit * 16);
      }
#pragma unroll
      for (int i = 0; i < OWN_TAPS; ++i) {
        const int tap = least(i * 4 + own_quarter(), TAPS - 1);
        const Bits<16> source = load_shared(halo + window_place(tap / K, tap % K) + unit * 16);
#pragma unroll
        for (int e = 0; e < PHASES * PER_UNIT; ++e) {
          values[e % PHASES][i] += widen<TYPE>(source, e / PHASES) * widen<TYPE>(pixels[e % PHASES], e / PHASES);
        }
      }
    }
  }

  template <class Visit>
  DEV void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < OWN_TAPS * PHASES; ++i) {
      const int tap = i / PHASES * 4 + own_quarter();
      if (tap < TAPS) visit(own_pixel(), tap, i % PHASES, values[i % PHASES][i / PHASES]);
    }
  }

 private:
  float values[PHASES][OWN_TAPS] = {};
};

// CARAFE's products on tensor cores.
//
// The windows of a patch's 8 pixels together cover (K + 1) x (K + 3) pixels. For each of the S x S phases the weights
// form a banded matrix, of those pixels by the 8, which is built once and stays in registers for all the channels:
//   y[channel][pixel] = x[channel][window] * band[window][pixel]
// The input gradient is the same product with dy and a mirrored band, summed over the phases. The mask gradient is
// x[window][channel] * dy[channel][pixel], of which the band is kept.
#pragma once

#include "cuda/carafe/carafe_tiles.cuh"

constexpr int WINDOW_W = K + 3, WINDOW = (K + 1) * WINDOW_W, STEPS = (WINDOW + 15) / 16, SLABS = UNITS / 2;

// Bytes into a halo tile. The padding of the last step repeats the last pixel, with weight 0.
DEV int window_place(int k) {
  k = least(k, WINDOW - 1);
  return ((Patch::row(0) + k / WINDOW_W) * HALO_W + Patch::column(0) + k % WINDOW_W) * PITCH;
}

// The tap by which `pixel` sees pixel `k` of the window, or -1.
DEV int tap_between(int k, int pixel) {
  const int a = k / WINDOW_W - pixel / 4, b = k % WINDOW_W - pixel % 4;
  return within(a, K) && within(b, K) ? a * K + b : -1;
}

// COUNT sets of sums, each of a chunk of channels for the patch.
template <int COUNT>
struct Sums {
  float values[COUNT][SLABS][4] = {};

  // Rounds them into a tile that has COUNT pixels for each source pixel. Returns whether this thread has a NaN.
  DEV bool put(u32 tile) const {
    float total = 0;
#pragma unroll
    for (int v = 0; v < COUNT; ++v) {
#pragma unroll
      for (int slab = 0; slab < SLABS; slab += 2) {
        u32 matrices[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = &values[v][slab + i / 2][i % 2 * 2];
          matrices[i] = narrow_pair<TYPE, false>(pair[0], pair[1]);
          total = fmaf(pair[0], pair[1], total);
        }
        store_transposed(matrices,
                         tile + Patch::place<COUNT>(Patch::lane() % 8, v) + slab * 32 + Patch::lane() / 8 * 16);
      }
    }
    return total != total;
  }
};

class Weights {
 public:
  DEV explicit Weights(const char* mask) {
    const int pixel = Patch::lane() / 4;
#pragma unroll
    for (int i = 0; i < STEPS * 4; ++i) {
      const int k = i / 2 * 8 + Patch::lane() % 4 * 2 + i % 2, tap = tap_between(k, pixel);
      const int at =
          PASS == kForward
              ? Mask::index(Patch::row(pixel), Patch::column(pixel), 0, 0) + tap
              : Mask::index(Patch::row(0) + k / WINDOW_W, Patch::column(0) + k % WINDOW_W, 0, 0) + TAPS - 1 - tap;
#pragma unroll
      for (int phase = 0; phase < S * S; ++phase) {
        const u32 weight =
            tap < 0 ? 0 : reinterpret_cast<const u16*>(mask)[at + Mask::index(0, 0, phase / S, phase % S)];
        u32& pair = band[phase][i / 4][i / 2 % 2];
        pair = i % 2 ? pair | weight << 16 : weight;
      }
    }
  }

  // Adds the halo tile's products with COUNT phases, from FIRST on, to as many sets of sums.
  template <int FIRST, int COUNT>
  DEV void apply(u32 halo, Sums<COUNT>& sums) const {
    const int lane = Patch::lane();
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const u32 at = halo + window_place(step * 16 + lane / 16 * 8 + lane % 8) + lane / 8 % 2 * 16;
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        u32 window[4];
        load_matrices<true>(window, at + slab * 32);
#pragma unroll
        for (int v = 0; v < COUNT; ++v) warp_multiply<TYPE>(sums.values[v][slab], window, band[FIRST + v][step]);
      }
    }
  }

 private:
  u32 band[S * S][STEPS][2];
};

class MaskSums {
 public:
  // `dy` is PHASE_ROWS tiles, one after the other.
  DEV void add(u32 halo, u32 dy) {
    const int lane = Patch::lane();
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      u32 window[STEPS][4];
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        load_matrices<false>(window[step], halo + window_place(step * 16 + lane % 16) + slab * 32 + lane / 16 * 16);
      }
#pragma unroll
      for (int phase = 0; phase < PHASE_ROWS * S; ++phase) {
        u32 pixels[2];
        load_matrices(pixels, dy + phase / S * TILE_H * TILE_W * S * PITCH + Patch::place<S>(lane % 8, phase % S) +
                                  slab * 32 + lane / 8 % 2 * 16);
#pragma unroll
        for (int step = 0; step < STEPS; ++step) warp_multiply<TYPE>(values[phase][step], window[step], pixels);
      }
    }
  }

  // Calls `visit(pixel, tap, phase, sum)` for this thread's share.
  template <class Visit>
  DEV void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < STEPS * 4; ++i) {
      const int pixel = Patch::lane() % 4 * 2 + i % 2, tap = tap_between(i / 2 * 8 + Patch::lane() / 4, pixel);
#pragma unroll
      for (int phase = 0; phase < PHASE_ROWS * S; ++phase) {
        if (tap >= 0) visit(pixel, tap, phase, values[phase][i / 4][i % 4]);
      }
    }
  }

 private:
  float values[PHASE_ROWS * S][STEPS][4] = {};
};

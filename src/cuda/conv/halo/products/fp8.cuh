// The product of halo.cu in fp8, with the contract of products/wgmma.cuh.
//
// Tensor cores keep only about 14 bits of a sum of fp8 products. So each block's sum over one tap and one chunk starts
// from zero, and the CUDA cores add it to the fp32 sums, times the scale of the pixel that the tap has read. While one
// warpgroup does that, the other has the tensor cores.
#pragma once

#include "cuda/conv/halo/products/mma.cuh"

class Fp8Product {
 public:
  static DEV void multiply(const HaloArguments& a, const Item& item, Shared& shared, const u32 (&block_units)[BLOCKS],
                           u32 next_turn, Sum (&sums)[BLOCKS][SUMS]) {
    // The last chunk's zeros are left out, as far as they fill whole products.
    constexpr int LAST_UNITS = (DEPTH - (CHUNKS - 1) * CHUNK + 31) / 32 * 2;
    EarlyTurn turn(a, item, next_turn);
    for_each_stage(a, item, [&](const Window& window, const Point&, int chunk) {
      shared.input.wait_full();
      turn.note_stage();
      if (LAST_UNITS == ROW_UNITS || CHUNKS == 1 || chunk == CHUNKS - 1) {
        add_stage<LAST_UNITS>(a, window, chunk, shared, block_units, sums);
      } else {
        add_stage<ROW_UNITS>(a, window, chunk, shared, block_units, sums);
      }
      barrier_arrive(shared.input.empty());
      shared.input.next();
    });
  }

  static DEV void hold(Sum (&)[SUMS]) {}

 private:
  template <int UNITS>
  static DEV void add_stage(const HaloArguments& a, const Window& window, int chunk, Shared& shared,
                            const u32 (&block_units)[BLOCKS], Sum (&sums)[BLOCKS][SUMS]) {
    const u32 first_row = threadIdx.x / 32 % 4 * 2 * a.octet_pitch + threadIdx.x % 32 / 4;
    const u32 own_scales = shared.input.data() + a.scales_in_stage + first_row * 4;
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
#pragma unroll 1
      for (int s = window.bounds[panel]; s < window.bounds[panel + 1]; ++s) {
        const u32 tap_units = a.steps[s] & 0xffff;
        float scales[BLOCKS][2];
#pragma unroll
        for (int i = 0; i < BLOCKS * 2; ++i) {
          const u32 row = (tap_units + block_units[i / 2]) / ROW_UNITS + i % 2 * a.octet_pitch;
          asm volatile("ld.shared.f32 %0, [%1];" : "=f"(scales[i / 2][i % 2]) : "r"(own_scales + row * 4) : "memory");
        }
        if (STREAM) shared.weights.wait_full();
        add<UNITS>(a, shared, tap_units, shared.weights_of(a.steps[s], chunk), block_units, scales, panel, sums);
        if (STREAM) shared.weights.next();
      }
    }
  }

  // Adds one tap, and releases its weights if they are streamed.
  template <int UNITS>
  static DEV void add(const HaloArguments& a, const Shared& shared, u32 tap_units, u32 weights,
                      const u32 (&block_units)[BLOCKS], const float (&scales)[BLOCKS][2], int panel,
                      Sum (&sums)[BLOCKS][SUMS]) {
#if WGMMA
    const Descriptor tap = describe(shared.input.data(), ROW_BYTES, a.octet_pitch * ROW_BYTES) + tap_units,
                     filter = describe(weights, 16, 128, PANEL * 16);
#pragma unroll
    for (int b = 0; b < BLOCKS; ++b) {
      float part[PANEL / 2];
      wgmma_fence();
      wgmma_anew(part, tap + block_units[b], filter);
#pragma unroll
      for (int k = 2; k < UNITS; k += 2) wgmma(part, tap + (block_units[b] + k), filter + k * PANEL);
      wgmma_commit();
      wgmma_wait<0>();
      pin(part);
      if (STREAM && b == BLOCKS - 1) barrier_arrive(shared.weights.empty());
#pragma unroll
      for (int i = 0; i < PANEL / 2; ++i) {
        Sum& sum = sums[b][panel * PANEL / 2 + i];
        sum = __fmaf_rn(part[i], scales[b][i / 2 % 2], sum);
      }
      // Or the next block's products would be started first, in registers of their own.
      pin(sums[b]);
    }
#else
    const MmaPlaces places(a);
    add_by_mma<UNITS>(a, sums, panel, block_units, shared.input.data() + places.in_stage + tap_units * 16,
                      weights + places.in_block, [&](int b, Sum* own, const u32(&rows)[4], const u32(&columns)[2]) {
                        float part[4] = {};
                        warp_multiply<kFloat8>(part, rows, columns);
#pragma unroll
                        for (int e = 0; e < 4; ++e) own[e] = __fmaf_rn(part[e], scales[b][e / 2], own[e]);
                      });
    if (STREAM) barrier_arrive(shared.weights.empty());
#endif
  }
};

// The matrix product for few columns, with vectors along the sum. Each output is a dot product of channels-last inputs,
// whose lanes are added up at the end, so every lane works and nothing is transposed.
//
// It is a panel whose columns are one float wide, and whose steps are a vector long: b is [k][j][lane].
#pragma once

#include "cpu/microkernels/float/products.hpp"

namespace tilefold::cpu::kernels {

template <class Isa, int kRows, int kColumns>
[[gnu::noinline]] void multiply_dots_block(const ProductArgs& args, int64_t first_row, Prefetcher<Isa>& prefetcher) {
  using Vec = typename Isa::Vec;
  constexpr int kLanes = Isa::kLanes, kSums = (kRows * kColumns + kLanes - 1) / kLanes * kLanes;
  Vec sums[kSums];
  const float* rows[kRows];
  TILEFOLD_UNROLL
  for (int i = 0; i < kSums; ++i) sums[i] = Vec{};
  TILEFOLD_UNROLL
  for (int i = 0; i < kRows; ++i) {
    rows[i] = static_cast<const float*>(args.a) + args.rows[first_row + i];
    __asm__("" : "+r"(rows[i]));
  }
  const auto* b = static_cast<const float*>(args.b);
  prefetcher.run(
      args.steps, args.depth, [&](int64_t step) __attribute__((always_inline)) {
        Vec weights[kColumns];
        TILEFOLD_UNROLL
        for (int j = 0; j < kColumns; ++j) weights[j] = Isa::in_register(Isa::load(b + j * kLanes));
        b += kColumns * kLanes;
        TILEFOLD_UNROLL
        for (int i = 0; i < kRows; ++i) {
          const Vec value = kColumns > 1 ? Isa::in_register(Isa::load(rows[i] + step)) : Isa::load(rows[i] + step);
          TILEFOLD_UNROLL
          for (int j = 0; j < kColumns; ++j)
            sums[i * kColumns + j] = Isa::fma(value, weights[j], sums[i * kColumns + j]);
        }
      });
  const auto* addend = static_cast<const float*>(args.addend) + first_row * args.addend_step;
  const Bounds bounds = args.c_rows != nullptr ? args.bounds : kUnbounded;
  float totals[kSums];
  TILEFOLD_UNROLL
  for (int i = 0; i < kSums; i += kLanes) Isa::store(totals + i, Isa::add_lanes(sums + i));
  for (int i = 0; i < kRows; ++i, addend += args.addend_step) {
    float* c = static_cast<float*>(args.c) +
               (args.c_rows != nullptr ? args.c_rows[first_row + i] : (first_row + i) * args.c_step);
    TILEFOLD_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      const float sum = totals[i * kColumns + j] + addend[j], raised = bounds.low > sum ? bounds.low : sum;
      c[j] = bounds.high < raised ? bounds.high : raised;
    }
  }
}

template <class Isa>
void multiply_dots(const ProductArgs& args) {
  for_product_blocks<Isa, Isa::kPlanarColumns, 1>(
      args, [&]<int kRows, int kColumns>(int64_t first, Prefetcher<Isa>& prefetcher) {
        multiply_dots_block<Isa, kRows, kColumns>(args, first, prefetcher);
      });
}

}  // namespace tilefold::cpu::kernels

// The two matrix-product microkernels: vectors along the columns, and vectors along the pixels.
//
// Both keep a block of sums in registers and find the activations through a table of offsets, one per step of the sum.
// The table costs one scalar load per step and makes taps, dilation and the tile's layout no concern of the loop.
// Sums start from zero and meet the addend at the end, so a long reduction in blocks is a sum of short sums.
#pragma once

#include "cpu/microkernels/prefetcher.hpp"

namespace tilefold::cpu::kernels {

/// Splits `count` into the fewest blocks of at most kMost, as evenly as can be, so that none is too small to hide the
/// latency of a multiply-add. Calls `block.operator()<size>(first)` for each.
template <int kMost, class Block>
TILEFOLD_INLINE void for_even_blocks(int64_t count, Block block) {
  const int64_t blocks = (count + kMost - 1) / kMost, small = count / blocks, large_blocks = count - small * blocks;
  for (int64_t i = 0, first = 0; i < blocks; ++i) {
    const int64_t size = small + (i < large_blocks ? 1 : 0);
    [&]<int... kSize>(std::integer_sequence<int, kSize...>) __attribute__((always_inline)) {
      (void)((size == kMost - kSize && (block.template operator()<kMost - kSize>(first), true)) || ...);
    }
    (std::make_integer_sequence<int, kMost>());
    first += size;
  }
}

/// Rows of sums that fit beside `vectors` weights and one broadcast value. More than 8 run out of address registers.
template <class Isa>
constexpr int rows_for(int vectors) {
  const int rows = (Isa::kRegisters - vectors - 1) / vectors;
  return rows < 8 ? rows : 8;
}

/// Calls `block.operator()<rows, width>(first row, prefetcher)` for each block of a product. The width is the fewest
/// units of kUnit columns that hold the product's, and at most kWidth.
template <class Isa, int kWidth, int kUnit, class Block>
void for_product_blocks(const ProductArgs& args, Block block) {
  if constexpr (kWidth > 1) {
    if (args.columns <= int64_t{kWidth - 1} * kUnit) return for_product_blocks<Isa, kWidth - 1, kUnit>(args, block);
  }
  constexpr int kMost = rows_for<Isa>(kWidth);
  Prefetcher<Isa> prefetcher(args.lookahead, (args.row_count + kMost - 1) / kMost);
  for_even_blocks<kMost>(
      args.row_count, [&]<int kRows>(int64_t first) { block.template operator()<kRows, kWidth>(first, prefetcher); });
}

template <class Isa, int kRows, int kVectors>
[[gnu::noinline]] void multiply_block(const ProductArgs& args, int64_t first_row, Prefetcher<Isa>& prefetcher) {
  using Vec = typename Isa::Vec;
  constexpr int64_t kLanes = Isa::kLanes;
  Vec sums[kRows][kVectors];
  const float* rows[kRows];
  TILEFOLD_UNROLL
  for (int i = 0; i < kRows; ++i) {
    rows[i] = static_cast<const float*>(args.a) + args.rows[first_row + i];
    __asm__("" : "+r"(rows[i]));  // else the compiler keeps the offsets, and adds the base at every step
    TILEFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[i][v] = Vec{};
  }
  const auto* b = static_cast<const float*>(args.b);
  prefetcher.run(
      args.steps, args.depth, [&](int64_t step) __attribute__((always_inline)) {
        Vec weights[kVectors];
        TILEFOLD_UNROLL
        for (int v = 0; v < kVectors; ++v) weights[v] = Isa::in_register(Isa::load(b + v * kLanes));
        b += kVectors * kLanes;
        TILEFOLD_UNROLL
        for (int i = 0; i < kRows; ++i) {
          const Vec value = Isa::broadcast(rows[i][step]);
          TILEFOLD_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[i][v] = Isa::fma(value, weights[v], sums[i][v]);
        }
      });
  const int64_t last = args.columns - (kVectors - 1) * kLanes, c_step = args.c_step, addend_step = args.addend_step;
  if (args.addend != nullptr) {
    const float* addend = static_cast<const float*>(args.addend) + first_row * addend_step;
    TILEFOLD_UNROLL
    for (int i = 0; i < kRows; ++i, addend += addend_step) {
      TILEFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[i][v] += Isa::load(addend + v * kLanes);
    }
  }
  const int64_t* c_rows = args.c_rows;
  if (c_rows != nullptr) {
    const Vec low = Isa::broadcast(args.bounds.low), high = Isa::broadcast(args.bounds.high);
    TILEFOLD_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      sums[i / kVectors][i % kVectors] = Isa::within(sums[i / kVectors][i % kVectors], low, high);
  }
  const auto row_of_c = [&, c = static_cast<float*>(args.c) ](int64_t i) __attribute__((always_inline)) {
    return c + (c_rows != nullptr ? c_rows[first_row + i] : (first_row + i) * c_step);
  };
  Vec ends[kRows];
  TILEFOLD_UNROLL
  for (int i = 0; i < kRows; ++i) {
    float* c = row_of_c(i);
    TILEFOLD_UNROLL
    for (int v = 0; v < kVectors - 1; ++v) Isa::store(c + v * kLanes, sums[i][v]);
    if (last == kLanes) {
      Isa::store(c + (kVectors - 1) * kLanes, sums[i][kVectors - 1]);
    } else if (Isa::kHasMasks) {
      Isa::store_first(c + (kVectors - 1) * kLanes, sums[i][kVectors - 1], last);
    } else {
      ends[i] = sums[i][kVectors - 1];
    }
  }
  if (last == kLanes || Isa::kHasMasks) return;
  for (int i = 0; i < kRows; ++i) Isa::store_first(row_of_c(i) + (kVectors - 1) * kLanes, ends[i], last);
}

template <class Isa>
void multiply_panel(const ProductArgs& args) {
  for_product_blocks<Isa, Isa::kPanelVectors, Isa::kLanes>(
      args, [&]<int kRows, int kVectors>(int64_t first, Prefetcher<Isa>& prefetcher) {
        multiply_block<Isa, kRows, kVectors>(args, first, prefetcher);
      });
}

template <class Isa, int kColumns, int kVectors>
[[gnu::noinline]] void multiply_planar_block(const ProductArgs& args, int64_t first, Prefetcher<Isa>& prefetcher) {
  using Vec = typename Isa::Vec;
  constexpr int64_t kLanes = Isa::kLanes;
  Vec sums[kColumns][kVectors];
  TILEFOLD_UNROLL
  for (int i = 0; i < kColumns * kVectors; ++i) sums[i / kVectors][i % kVectors] = Vec{};
  const float *a = static_cast<const float*>(args.a) + first * kLanes, *b = static_cast<const float*>(args.b);
  prefetcher.run(
      args.steps, args.depth, [&](int64_t step) __attribute__((always_inline)) {
        const float* pixels = a + step;
        Vec weights[kColumns];
        TILEFOLD_UNROLL
        for (int j = 0; j < kColumns; ++j) weights[j] = Isa::broadcast(b[j]);
        b += kColumns;
        TILEFOLD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Vec value = Isa::in_register(Isa::load(pixels + v * kLanes));
          TILEFOLD_UNROLL
          for (int j = 0; j < kColumns; ++j) sums[j][v] = Isa::fma(value, weights[j], sums[j][v]);
        }
      });
  const auto* addend = static_cast<const float*>(args.addend);
  const int64_t addend_step = args.addend_step;
  TILEFOLD_UNROLL
  for (int j = 0; j < kColumns; ++j) {
    float* c = static_cast<float*>(args.c) + j * args.c_step + first * kLanes;
    const float* from = addend + j * addend_step + (addend_step == 0 ? j : first * kLanes);
    TILEFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v)
      Isa::store(c + v * kLanes,
                 sums[j][v] + (addend_step == 0 ? Isa::broadcast(*from) : Isa::load(from + v * kLanes)));
  }
}

template <class Isa>
void multiply_planar(const ProductArgs& args) {
  for_product_blocks<Isa, Isa::kPlanarColumns, 1>(
      args, [&]<int kVectors, int kColumns>(int64_t first, Prefetcher<Isa>& prefetcher) {
        multiply_planar_block<Isa, kColumns, kVectors>(args, first, prefetcher);
      });
}

}  // namespace tilefold::cpu::kernels

// Keeps an infinity or a NaN within its window on tensor cores, where it also meets the holes of holes.cuh.
//
// Such an input spoils its row in every column of a panel, so one look at each panel finds it, and ordinary data pays
// no more than that. A warp that finds one stores nothing, and computes its fragment again from global memory by
// mma.sync: once with those inputs as zeros, and twice more to count, in each sum, the ones that meet a real weight and
// the signs that they give. It shares nothing with other warps, so it serves any loader and any product.
#pragma once

#include "cuda/device/gather.cuh"
#include "cuda/device/holes.cuh"
#include "cuda/device/warp.cuh"

constexpr bool MENDS = HOLES && OPERAND != kFloat32;

// The same for the whole warp. A row that stands for no pixel may hold anything.
template <int COUNT>
DEV bool is_spoilt(const Sum (&sums)[COUNT], bool first_row_real = true, bool second_row_real = true) {
  if constexpr (!MENDS) return false;
  bool spoilt = false;
#pragma unroll
  for (int i = 0; i < COUNT; i += PANEL / 2)
    spoilt |= (first_row_real & !isfinite(float(sums[i]))) | (second_row_real & !isfinite(float(sums[i + 2])));
  return __any_sync(~0u, spoilt);
}

// Each lane of a quad brings a whole unit of the depth, for both rows and for its column of an octet.
template <class Sum>
DEV void multiply_units(Sum* sums, const Bits<16> (&x)[2], const Bits<16>& w) {
#pragma unroll
  for (int k = 0; k < 4; k += 2) {
    warp_multiply<OPERAND>(sums, {x[0].word[k], x[1].word[k], x[0].word[k + 1], x[1].word[k + 1]},
                           {w.word[k], w.word[k + 1]});
  }
}

template <class Sum, int OCTETS>
DEV void add_exactly(Sum* sums, Bits<16> (&x)[2], const Bits<16> (&w)[OCTETS]) {
  constexpr u32 ONES = format_of(OPERAND).one * LANE_ONES, INFINITE = format_of(OPERAND).infinity;
  Bits<16> wild[2], wild_signs[2];  // 1 for an infinity or a NaN; 1 or -1 for an infinity
  u32 any = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    u32& word = x[i / 4].word[i % 4];
    const u32 lanes = lanes_from(word, INFINITE);
    wild[i / 4].word[i % 4] = lanes & ONES;
    wild_signs[i / 4].word[i % 4] = lanes & ~lanes_from(word, INFINITE + 1) & (ONES | (word & LANE_SIGNS));
    word &= ~lanes;
    any |= lanes;
  }
#pragma unroll
  for (int j = 0; j < OCTETS; ++j) multiply_units(sums + 4 * j, x, w[j]);
  if (!__any_sync(~0u, any)) return;
#pragma unroll
  for (int j = 0; j < OCTETS; ++j) {
    Bits<16> real, signs;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const u32 word = w[j].word[k], nonzero = lanes_from(word, 1);
      real.word[k] = (nonzero | ~negative_lanes(word)) & ONES;
      signs.word[k] = nonzero & (ONES | (word & LANE_SIGNS));
    }
    float counts[4] = {}, balances[4] = {};
    multiply_units(counts, wild, real);
    multiply_units(balances, wild_signs, signs);
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      // Infinities of one sign give that infinity, and anything else 0 times it, which is NaN.
      if (counts[e] > 0)
        sums[4 * j + e] += (fabsf(balances[e]) == counts[e] ? balances[e] : 0) * __uint_as_float(0x7f800000);
    }
  }
}

// Computes and stores WIDTH columns from `offset` in the tile, which are part of one panel or else whole panels.
// Every branch is the same for the whole warp: one that is not costs the caller's products their uniform registers.
// for_each_tap(panel, visit) calls visit(the slot within the tile, its input offset) until that returns false.
template <int WIDTH, class ForEachTap>
DEV void mend(const Tensors& t, const ColumnTile& columns, u32 offset, const Point (&positions)[2],
              ForEachTap for_each_tap) {
  if constexpr (MENDS) {
    constexpr int PART = least(WIDTH, PANEL), OCTETS = PART / 8, BATCH = gcd(OCTETS, 8), UNITS = CHUNKS * ROW_UNITS;
    const u32 first = columns.tile * TILE_COLUMNS + offset, quad = threadIdx.x % 4;
    const Fragment<WIDTH> fragment(t, columns.group, first, positions);
    Sum sums[WIDTH / 2];
    fragment.begin(sums);
    // A sum that is NaN is final. Those that are never stored start so, which lets data full of NaNs end early.
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i) {
      if (positions[i / 2 % 2].n < 0 || !decode_column(permuted(first + i / 4 * 8 + quad * 2 + i % 2)).real)
        sums[i] = __uint_as_float(0x7fffffff);
    }
    static_for<WIDTH / PART>([&](auto part) {
      auto* const own = sums + part.value * PART / 2;
      for_each_tap(offset / PANEL + part.value, [&](int slot, const Point& tap) {
#pragma unroll 1
        for (int step = 0; step < UNITS; step += 4) {
          const int unit = step + quad;
          Piece<1> pieces[2];
#pragma unroll
          for (int h = 0; h < 2; ++h) {
            const Point& q = positions[h];
            pieces[h].load(
                t, {unit < UNITS ? q.n : -1, q.z * IN_STEP_Z + tap.z, q.y * IN_STEP_Y + tap.y, q.x * IN_STEP_X + tap.x},
                columns.group, unit * UNIT);
          }
          const char* weights = t.packed + columns.weights +
                                ((i64(slot) * UNITS + unit) * PANEL + offset % PANEL + threadIdx.x % 32 / 4) * 16;
#pragma unroll
          for (int j = 0; j < OCTETS; j += BATCH) {
            Bits<16> w[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; ++i) w[i] = load_if<16>(unit < UNITS, weights + (j + i) * 128);
            Bits<16> x[2] = {pieces[0].unit(t, 0), pieces[1].unit(t, 0)};
            add_exactly(own + 4 * j, x, w);
          }
          bool open = false;
#pragma unroll
          for (int i = 0; i < PART / 2; ++i) open |= own[i] == own[i];
          if (!__any_sync(~0u, open)) return false;
        }
        return true;
      });
    });
    fragment.store(sums);
  }
}

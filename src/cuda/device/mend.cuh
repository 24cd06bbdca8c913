// Keeps an infinity or a NaN within its window on tensor cores, where it also meets the holes of holes.cuh.
//
// Such an input spoils its row in every column of a panel, so one look at each panel finds it, and ordinary data pays
// no more than that. A warp that finds one stores nothing, and computes its fragment again from memory by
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

// From global or shared memory; zeros unless `ok`.
DEV Bits<16> load_anywhere(bool ok, const char* at) {
  Bits<16> bits = {};
  u32* w = bits.word;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.v4.u32 {%0,%1,%2,%3}, [%4];}"
               : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
               : "l"(at), "r"(u32(ok)));
  return bits;
}

// The same for the whole warp.
template <int STEPS>
DEV bool any_wild(const Bits<16> (&x)[STEPS][2]) {
  u32 carries = 0;
#pragma unroll
  for (int i = 0; i < STEPS * 8; ++i)
    carries |= OperandLanes::reaching(x[i / 8][i / 4 % 2].word[i % 4], format_of(OPERAND).infinity);
  return __any_sync(~0u, carries & OperandLanes::SIGNS);
}

template <class Sum, int OCTETS>
DEV void add_exactly(Sum* sums, Bits<16> (&x)[2], const Bits<16> (&w)[OCTETS]) {
  constexpr u32 ONES = format_of(OPERAND).one * OperandLanes::ONES, INFINITE = format_of(OPERAND).infinity;
  Bits<16> wild[2], wild_signs[2];  // 1 for an infinity or a NaN; 1 or -1 for an infinity
  u32 any = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    u32& word = x[i / 4].word[i % 4];
    const u32 lanes = OperandLanes::from(word, INFINITE);
    wild[i / 4].word[i % 4] = lanes & ONES;
    wild_signs[i / 4].word[i % 4] =
        lanes & ~OperandLanes::from(word, INFINITE + 1) & (ONES | (word & OperandLanes::SIGNS));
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
      const u32 word = w[j].word[k], nonzero = OperandLanes::from(word, 1);
      real.word[k] = (nonzero | ~OperandLanes::negative(word)) & ONES;
      signs.word[k] = nonzero & (ONES | (word & OperandLanes::SIGNS));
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
// `tile_weights` may lie in shared memory.
// Every branch is the same for the whole warp: one that is not costs the caller's products their uniform registers.
// for_each_tap(panel, visit) calls visit(the slot within the tile, its input offset) until that returns false.
template <int WIDTH, class ForEachTap>
DEV void mend(const Tensors& t, const ColumnTile& columns, const char* tile_weights, u32 offset,
              const Point (&positions)[2], ForEachTap for_each_tap) {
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
        // The loads of this many steps are in flight together.
        constexpr int STEPS = UNITS > 4 && OCTETS <= 8 && Piece<1>::REGISTERS <= 4 ? 2 : 1;
#pragma unroll 1
        for (int step = 0; step < UNITS; step += 4 * STEPS) {
          Piece<1> pieces[STEPS][2];
#pragma unroll
          for (int i = 0; i < STEPS * 2; ++i) {
            const Point& q = positions[i % 2];
            const int unit = step + i / 2 * 4 + quad;
            pieces[i / 2][i % 2].load(
                t, {unit < UNITS ? q.n : -1, q.z * IN_STEP_Z + tap.z, q.y * IN_STEP_Y + tap.y, q.x * IN_STEP_X + tap.x},
                columns.group, unit * UNIT);
          }
          const char* weights =
              tile_weights + ((i64(slot) * UNITS + step + quad) * PANEL + offset % PANEL + threadIdx.x % 32 / 4) * 16;
          bool wild = false;
#pragma unroll
          for (int j = 0; j < OCTETS; j += BATCH) {
            Bits<16> w[STEPS][BATCH], x[STEPS][2];
#pragma unroll
            for (int i = 0; i < STEPS * BATCH; ++i) {
              const int ahead = i / BATCH * 4;
              w[i / BATCH][i % BATCH] =
                  load_anywhere(step + ahead + quad < UNITS, weights + ahead * PANEL * 16 + (j + i % BATCH) * 128);
            }
#pragma unroll
            for (int i = 0; i < STEPS * 2; ++i) x[i / 2][i % 2] = pieces[i / 2][i % 2].unit(t, 0);
            wild = any_wild(x);
            if (wild) {
#pragma unroll
              for (int s = 0; s < STEPS; ++s) add_exactly(own + 4 * j, x[s], w[s]);
            } else {
#pragma unroll
              for (int i = 0; i < STEPS * BATCH; ++i)
                multiply_units(own + 4 * (j + i % BATCH), x[i / BATCH], w[i / BATCH][i % BATCH]);
            }
          }
          if (!wild) continue;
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

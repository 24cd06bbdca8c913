// Reads the rows of the product from an input of any layout, as prologue.cuh asks, and converts to the operand type.
//
// A row is one pixel's channels. For thin inputs it is FOLD_Z x FOLD_Y x FOLD_X pixels, FOLD_STEP_* apart, as
// [z][y][x][channel], so that the reduction is not mostly padding.
// Constants: X_RUN adjacent channels to a load, ALONG_ROWS (adjacent lanes take adjacent pixels, not adjacent
// channels).
#pragma once

#include "cuda/device/columns.cuh"
#include "cuda/device/prologue.cuh"

constexpr bool FOLDED = FOLD_Z * FOLD_Y * FOLD_X > 1;

struct Folded {
  int channel, z, y, x;
};

DEV Folded unfold(u32 k) {
  if constexpr (!FOLDED) return {int(k), 0, 0, 0};
  const u32 tap = k / CIN;
  return {int(k % CIN), int(FOLD_Z == 1 ? 0 : tap / (FOLD_Y * FOLD_X)) * FOLD_STEP_Z,
          int(tap / FOLD_X % FOLD_Y) * FOLD_STEP_Y, int(tap % FOLD_X) * FOLD_STEP_X};
}

DEV bool in_image(const Tensors& t, const Point& p) {
  return within(p.n, t.batch) & within(p.z, t.in[0]) & within(p.y, t.in[1]) & within(p.x, t.in[2]);
}

// UNITS times 16 bytes of one row. Loading and converting are apart, so that other work can go between them.
template <int UNITS>
class Piece {
 public:
  Piece() = default;
  // Of elements that have been loaded already, each in the low bits of a word.
  DEV explicit Piece(const u32 (&elements)[UNITS * UNIT]) {
#pragma unroll
    for (int i = 0; i < UNITS * UNIT; ++i) runs[i].word[0] = elements[i];
  }

  DEV void load(const Tensors& t, const Point& p, int group, int first) {
    const Strides& s = t.x_strides;
    const i64 channel_stride = X_UNIT ? 1 : s.c;
    const u32 start = group * CIN + (FOLDED ? 0 : first);
    const char* pixel = advance(t.x, offset_of(p, s) + (X_BLOCK > 0 ? 0 : start * channel_stride));
#pragma unroll
    for (int i = 0; i < UNITS * UNIT; i += X_RUN) {
      const Folded f = unfold(FOLDED ? first + i : i);
      const bool ok = in_image(t, {p.n, p.z + f.z, p.y + f.y, p.x + f.x}) & (DEPTH % CHUNK == 0 || first + i < DEPTH);
      runs[i / X_RUN] = load_if<X_RUN * SIZE>(
          ok,
          advance(pixel, f.z * s.z + f.y * s.y + f.x * s.x +
                             channel_offset<X_BLOCK>((X_BLOCK > 0 ? start : 0) + f.channel, s, channel_stride)),
          padding_word(t));
      if constexpr (MASKS) inside[i / X_RUN] = ok;
    }
  }

  DEV Bits<16> unit(const Tensors& t, int u) const {
    if constexpr (OPERAND == TYPE && !TRANSFORMS) {
      Bits<16> bits;
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const int i = u * UNIT + w * 4 / SIZE;
        if constexpr (X_RUN * SIZE == 1) {
          bits.word[w] =
              pack_bytes({runs[i].word[0], runs[i + 1].word[0], runs[i + 2].word[0], runs[i + 3].word[0]}).word[0];
        } else if constexpr (X_RUN * SIZE == 2) {
          bits.word[w] = __byte_perm(runs[i / X_RUN].word[0], runs[i / X_RUN + 1].word[0], 0x5410);
        } else {
          bits.word[w] = runs[i / X_RUN].word[i % X_RUN * SIZE / 4];
        }
      }
      return bits;
    } else {
      float values[UNIT];
#pragma unroll
      for (int e = 0; e < UNIT; ++e) {
        const int i = u * UNIT + e;
        values[e] = prepare(t, widen<TYPE>(runs[i / X_RUN], i % X_RUN), !MASKS || inside[i / X_RUN]);
      }
      return narrow<OPERAND>(values);
    }
  }

  static constexpr int REGISTERS = UNITS * UNIT / X_RUN * ((X_RUN * SIZE + 3) / 4);

 private:
  Bits<X_RUN * SIZE> runs[UNITS * UNIT / X_RUN];
  bool inside[UNITS * UNIT / X_RUN];
};

// Reads a folded row of a thin input by aligned loads of STRIP_RUN elements, where gather.cuh would take one at a time.
//
// A strip is what the row has of one line of x: its taps along x, of one channel or, if STRIP_CHANNELS is CIN, of all.
// Lines are whole runs, so a run lies inside the image or in its padding. The strip starts anywhere in its first run,
// and is shifted into place in registers.
#pragma once

#include "cuda/device/gather.cuh"

// With the members of Piece.
template <int UNITS>
class Strips {
  static constexpr int LENGTH = FOLD_X * STRIP_CHANNELS, COUNT = DEPTH / LENGTH, PLANES = CIN / STRIP_CHANNELS;
  static constexpr int RUNS = (LENGTH + 2 * STRIP_RUN - 2) / STRIP_RUN, RUN_WORDS = STRIP_RUN * SIZE / 4,
                       WORDS = RUNS * RUN_WORDS;

 public:
  DEV void load(const Tensors& t, const Point& p, int group, int) {
    const Strides& s = t.x_strides;
    const int start = p.x * STRIP_CHANNELS, first = start & -STRIP_RUN;
    lead = start - first;
    const char* const line = advance(t.x, offset_of({p.n, p.z, p.y, 0}, s) + i64(group) * CIN * s.c + first);
#pragma unroll
    for (int strip = 0; strip < COUNT; ++strip) {
      const Folded f = unfold(strip / PLANES * FOLD_X * CIN + strip % PLANES);
      const bool ok = in_image(t, {p.n, p.z + f.z, p.y + f.y, 0});
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        const int at = run * STRIP_RUN;
        const auto bits =
            load_if<STRIP_RUN * SIZE>(ok & within(first + at, t.in[2] * STRIP_CHANNELS) & (at < LENGTH + lead),
                                      advance(line, f.z * s.z + f.y * s.y + f.channel * s.c + at));
#pragma unroll
        for (int w = 0; w < RUN_WORDS; ++w) words[strip][run * RUN_WORDS + w] = bits.word[w];
      }
    }
  }

  DEV Bits<16> unit(const Tensors& t, int u) const {
    u32 elements[UNIT];
#pragma unroll
    for (int e = 0; e < UNIT; ++e) {
      const int k = u * UNIT + e, strip = k / (FOLD_X * CIN) * PLANES + k % PLANES, i = k % (FOLD_X * CIN) / PLANES;
      elements[e] = k >= DEPTH ? 0 : SIZE == 4 ? word_of(strip, i) : word_of(strip, i / 2) >> i % 2 * 16;
    }
    return Piece<1>(elements).unit(t, 0);
  }

  static constexpr int REGISTERS = COUNT * WORDS + 1;

 private:
  // Word w from the strip's start, of which the bits of `lead` from BIT up have been skipped.
  template <int BIT = 1>
  DEV u32 word_of(int strip, int w) const {
    if constexpr (BIT == STRIP_RUN) {
      return w < WORDS ? words[strip][w] : 0;
    } else if constexpr (BIT * SIZE == 2) {
      return __funnelshift_r(word_of<2 * BIT>(strip, w), word_of<2 * BIT>(strip, w + 1), lead * 16);
    } else {
      const u32 near = word_of<2 * BIT>(strip, w), far = word_of<2 * BIT>(strip, w + BIT * SIZE / 4);
      return lead & BIT ? far : near;
    }
  }

  u32 words[COUNT][WORDS], lead;
};

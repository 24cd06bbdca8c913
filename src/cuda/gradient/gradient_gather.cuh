// Fills the stages of gradient_tiled.cu from tensors of any layout. A stage holds, for each of DEPTH pixels, a line of
// rows (tap, channel) of x and a line of channels of y.
//
// A thread keeps the same 16 bytes of every line, so it works out its taps once. What differs by pixel is worked out by
// one thread and read by all: the address, and the range of taps that lie inside the image.
#pragma once

#include "cuda/gradient/gradient_sum.cuh"

constexpr int UNIT = 16 / SIZE;

// A tap's three indices share a word, each under a guard bit, so that two sums test all their ranges.
DEV constexpr int field_bits(int taps) { return taps == 0 ? 1 : 1 + field_bits(taps / 2); }
constexpr int SHIFT_Y = field_bits(KERNEL_X), SHIFT_Z = SHIFT_Y + field_bits(KERNEL_Y);
constexpr u32 GUARDS = 1u << (SHIFT_Y - 1) | 1u << (SHIFT_Z - 1) | 1u << (SHIFT_Z + field_bits(KERNEL_Z) - 1);
DEV constexpr u32 fields(u32 z, u32 y, u32 x) { return (z << SHIFT_Z) + (y << SHIFT_Y) + x; }

struct alignas(16) Pixel {
  const char* address;
  u32 less_first, plus_last;  // GUARDS less the first tap inside, and plus the last

  DEV bool has(u32 tap) const { return ((less_first + tap) & (plus_last - tap) & GUARDS) == GUARDS; }
};

// The taps that lie less than `distance` from the first.
template <int TAPS, int DILATION>
DEV u32 taps_before(i64 distance) {
  return distance <= 0 ? 0 : distance > (TAPS - 1) * DILATION ? TAPS : (u32(distance) + DILATION - 1) / DILATION;
}

DEV void describe_pixel(const GatheredGradientArguments& a, u32 index, int group, Pixel& x, Pixel& y) {
  const GradientTensors& t = a.tensors;
  const Point o = unflatten(index, a.out);
  const Point p = {o.n, o.z * STRIDE_Z - t.pad[0], o.y * STRIDE_Y - t.pad[1], o.x * STRIDE_X - t.pad[2]};
  const auto before = [&](i64 z, i64 y, i64 x) {
    return fields(taps_before<KERNEL_Z, DILATION_Z>(z - p.z), taps_before<KERNEL_Y, DILATION_Y>(y - p.y),
                  taps_before<KERNEL_X, DILATION_X>(x - p.x));
  };
  constexpr u32 NONE = GUARDS - fields(1, 1, 1);
  const bool real = index < a.pixels;
  x = {advance(t.x, offset_of(p, t.x_strides) + i64(group) * CIN * t.x_strides.c), GUARDS - before(0, 0, 0),
       real ? NONE + before(t.in[0], t.in[1], t.in[2]) : NONE};
  y = {advance(t.y, offset_of(o, t.y_strides) + i64(group) * COUT * t.y_strides.c), GUARDS, real ? GUARDS : NONE};
}

struct Row {
  int channel, z, y, x;
};

template <int CHANNELS>
DEV Row row_of(u32 index) {
  const u32 tap = index / CHANNELS;
  return {int(index % CHANNELS), int(tap / KERNEL_X / KERNEL_Y), int(tap / KERNEL_X % KERNEL_Y), int(tap % KERNEL_X)};
}

// WIDTH of the TOTAL rows of one tensor. A load takes RUN channels. With ALONG, adjacent lanes take adjacent pixels.
template <int WIDTH, int TOTAL, int CHANNELS, int RUN, bool ALONG>
class Lines {
 public:
  // Eight lines that ldmatrix reads, or four that a quarter of a warp does, then share no bank.
  static constexpr int PITCH = WIDTH * SIZE + (SIZE == 2 ? 16 : 32), BYTES = DEPTH * PITCH;

  DEV Lines(u32 first, const Strides& s)
      : unit(ALONG ? threadIdx.x / PASS : threadIdx.x % UNITS), line(ALONG ? threadIdx.x % PASS : threadIdx.x / UNITS) {
    first += unit * UNIT;
    idle = first >= TOTAL;
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const Row r = TOTAL == CHANNELS ? Row{int(first + i * RUN), 0, 0, 0} : row_of<CHANNELS>(first + i * RUN);
      offsets[i] = r.channel * s.c + r.z * DILATION_Z * s.z + r.y * DILATION_Y * s.y + r.x * DILATION_X * s.x;
      taps[i] = TOTAL % UNIT == 0 || first + i * RUN < TOTAL ? fields(r.z, r.y, r.x) : KERNEL_X;
    }
  }

  DEV void load(const Pixel* pixels) {
    if (idle) return;
#pragma unroll
    for (int p = 0; p < PASSES; ++p) {
      const Pixel pixel = pixels[p * PASS + line];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        const u32 tap = taps[SAME_TAP ? 0 : i];
        held[p][i] = load_if<RUN * SIZE>(pixel.has(tap), advance(pixel.address, offsets[i]));
      }
    }
  }

  // The rows past TOTAL keep whatever was there: their products are not stored.
  DEV void store(u32 stage) const {
    if (idle) return;
#pragma unroll
    for (int p = 0; p < PASSES; ++p) {
      Bits<16> bits;
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        if constexpr (RUN * SIZE == 2) {
          bits.word[w] = __byte_perm(held[p][2 * w].word[0], held[p][2 * w + 1].word[0], 0x5410);
        } else {
          bits.word[w] = held[p][w * 4 / (RUN * SIZE)].word[w % (RUN * SIZE / 4)];
        }
        if constexpr (OPERAND == kTFloat32) bits.word[w] = narrow<kTFloat32>({widen<kFloat32>(bits, w)}).word[0];
      }
      store_shared(stage + (p * PASS + line) * PITCH + unit * 16, bits);
    }
  }

 private:
  static constexpr int UNITS = WIDTH / UNIT, PASS = kGradientThreads / UNITS, PASSES = DEPTH / PASS, LOADS = UNIT / RUN;
  static constexpr bool SAME_TAP = CHANNELS % UNIT == 0;

  int unit, line;
  bool idle;
  typename Either<FAR, i64, int>::Type offsets[LOADS];
  u32 taps[LOADS];
  Bits<RUN * SIZE> held[PASSES][LOADS];
};

// Depthwise layers with large kernels on tensor cores, where each line of taps is a banded matrix.
//
// A warp has one pair of channels, which is one word of a pixel. A row of its product is a quad of outputs along x: the
// depth runs over the PIECES quads of inputs that those read, and the columns over the four outputs, both by [pixel]
// [channel]. About a third of the multiplications are real, which is still three times what the CUDA cores do.
// The 16 rows are quads of several planes. They walk down y together, so a line is loaded once for all KERNEL_Y taps.
//
// A block keeps 16 channels, and so its weights stay in registers from tile to tile. In shared memory each pair has its
// own array, for the tile's inputs and for its outputs. The zeros of a band turn an infinity or a NaN into NaNs beside
// it, so a tile that has one takes a slower path.
// Constants: KERNEL_*, TILE_*, CHANNELS, RESIDUAL.
#include "cuda/device/dense_pack.cuh"
#include "cuda/device/lanes.cuh"
#include "cuda/device/prologue.cuh"
#include "cuda/device/warp.cuh"

constexpr int PAIRS = 8, THREADS = PAIRS * 32, SLICES = (CHANNELS + 2 * PAIRS - 1) / (2 * PAIRS);
constexpr int PIECES = (KERNEL_X + 2) / 4 + 1, QUADS = TILE_X / 4;

using Halves = WordLanes<16>;
constexpr u32 SIGNS = Halves::SIGNS, INFINITE = format_of(TYPE).infinity;
// A NaN that no conversion gives. It stands for an output whose window has infinities.
constexpr u32 UNKNOWN = 0xffff;

// The words of all pairs for a box of pixels. Two planes, or two units of 8 channels, lie half of the banks apart.
// A column is one such unit in every plane.
template <int Z, int Y, int X>
struct Box {
  static constexpr int PLANES = Z, LINE = X, PLANE = banded_plane_words(Y * X), PAIR = banded_pair_words(Z, Y*X),
                       COLUMNS = Y * X * 2;

  static DEV Point pixel_of(u32 column) { return {0, 0, int(column / 2 / X), int(column / 2 % X)}; }
  static DEV int word_of(u32 column) { return column % 2 * 4 * PAIR + column / 2; }
};
using Inputs = Box<TILE_Z + KERNEL_Z - 1, TILE_Y + KERNEL_Y - 1, TILE_X + 4 * (PIECES - 1)>;
using Outputs = Box<TILE_Z, TILE_Y, TILE_X>;

DEV Point moved(const Point& corner, const Point& by) {
  return {corner.n, corner.z + by.z, corner.y + by.y, corner.x + by.x};
}

DEV bool is_in_plane(const Point& p, const int (&extents)[3], int channel) {
  return within(p.y, extents[1]) & within(p.x, extents[2]) & (channel < CHANNELS);
}

// Within a box, which the host has seen to span less than 2^31 elements.
DEV int near_offset(const Point& p, const Strides& s) { return p.z * int(s.z) + p.y * int(s.y) + p.x * int(s.x); }

// Fills a box with `change` of each word of a tensor, and with zeros outside it. `channel` is the thread's own first.
template <class Words, class Change>
DEV void fill(u32* words, const void* tensor, const Strides& strides, const int (&extents)[3], const Point& corner,
              int channel, Change change) {
  // About eight loads are in flight.
  constexpr int Z = Words::PLANES, BATCH = least(most(8 / Z, 1), (Words::COLUMNS + THREADS - 1) / THREADS);
  const char* const start = advance(tensor, offset_of(corner, strides) + channel);
#pragma unroll 1
  for (u32 first = threadIdx.x; first < Words::COLUMNS; first += BATCH * THREADS) {
    Bits<16> units[BATCH][Z];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const Point own = Words::pixel_of(first + i * THREADS);
      const bool ok = first + i * THREADS < Words::COLUMNS && is_in_plane(moved(corner, own), extents, channel);
#pragma unroll
      for (int z = 0; z < Z; ++z) {
        units[i][z] = load_if<16>(ok & within(corner.z + z, extents[0]),
                                  advance(start, near_offset({0, z, own.y, own.x}, strides)));
      }
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (first + i * THREADS >= Words::COLUMNS) break;
      u32* const to = words + Words::word_of(first + i * THREADS);
#pragma unroll
      for (int k = 0; k < Z * 4; ++k)
        to[k / 4 * Words::PLANE + k % 4 * Words::PAIR] = change(units[i][k / 4].word[k % 4]);
    }
  }
}

// A row of dense_pack.cuh. A transposed layer is a convolution with its taps reversed.
DEV float packed_at(const Tensors& t, int row, int channel) {
  return channel < CHANNELS ? reinterpret_cast<const float*>(t.packed)[i64(row) * CHANNELS + channel] : 0;
}
DEV float weight_at(const Tensors& t, int line, int x, int channel) {
  const int tap = line * KERNEL_X + x;
  return packed_at(t, LEADING_ROWS + (TRANSPOSED ? KERNEL_Z * KERNEL_Y * KERNEL_X - 1 - tap : tap), channel);
}

DEV float with_bias(const Tensors& t, float sum, int channel) {
  return fmaf(sum, W_SCALE ? packed_at(t, 1, channel) : 1, packed_at(t, 0, channel));
}

// The lane's part of the weights of one pair.
class Bands {
 public:
  DEV Bands(const Tensors& t, int channel) {
#pragma unroll
    for (int i = 0; i < KERNEL_Z * KERNEL_Y * PIECES; ++i) {
      const int x = tap_of(i % PIECES);
      bands[i / PIECES][i % PIECES] =
          band_word(within(x, KERNEL_X) ? weight_at(t, i / PIECES, x, channel + threadIdx.x / 4 % 2) : 0);
    }
#pragma unroll
    for (int e = 0; e < 2; ++e)
      biases[e] = packed_at(t, 0, channel + e), scales[e] = W_SCALE ? packed_at(t, 1, channel + e) : 1;
  }

  // Computes the quads from `first_quad` on. Their words in `outputs` hold the residual, if there is one.
  // With WILD, infinities and NaNs are multiplied as zeros, and a second product tallies those of each window.
  template <bool WILD>
  DEV void multiply(const Tensors& t, const u32* inputs, u32* outputs, u32 first_quad) const {
    const u32* from[2];
    u32* to[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const u32 quad = first_quad + h * 8 + threadIdx.x % 32 / 4, x = quad % QUADS * 4 + threadIdx.x % 4;
      from[h] = inputs + quad / QUADS * Inputs::PLANE + x;
      to[h] = outputs + quad / QUADS * Outputs::PLANE + x;
    }
    u32 ones[PIECES];
#pragma unroll
    for (int i = 0; i < PIECES; ++i) ones[i] = band_word(within(tap_of(i), KERNEL_X));
    float sums[TILE_Y][4] = {}, tallies[TILE_Y][4] = {};
    static_for<TILE_Y + KERNEL_Y - 1>([&](auto line) {
      constexpr int y = line.value, done = y - (KERNEL_Y - 1), FIRST = most(done, 0), LAST = least(y, TILE_Y - 1);
      u32 marks[PIECES][2] = {};
#pragma unroll
      for (int z = 0; z < KERNEL_Z; ++z) {
        u32 a[PIECES][2];
#pragma unroll
        for (int i = 0; i < PIECES * 2; ++i) {
          u32& word = a[i / 2][i % 2] = from[i % 2][z * Inputs::PLANE + y * Inputs::LINE + i / 2 * 4];
          if constexpr (WILD) marks[i / 2][i % 2] |= take_wild(word);
        }
#pragma unroll
        for (int out = FIRST; out <= LAST; ++out) add_line(sums[out], a, bands[z * KERNEL_Y + y - out]);
      }
      if constexpr (WILD) {
        float of_line[4] = {};
        add_line(of_line, marks, ones);
#pragma unroll
        for (int i = FIRST * 4; i < (LAST + 1) * 4; ++i) tallies[i / 4][i % 4] += of_line[i % 4];
      }
      if constexpr (done >= 0) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          u32& word = to[h][done * Outputs::LINE];
          float pair[2];
          u32 unknown = 0;
#pragma unroll
          for (int e = 0; e < 2; ++e) {
            const float tally = tallies[done][2 * h + e];
            pair[e] =
                fmaf(tally >= NAN_MARK ? __uint_as_float(0x7fffffff) : sums[done][2 * h + e], scales[e], biases[e]);
            if constexpr (RESIDUAL) pair[e] += widen<TYPE>(Bits<4>{word}, e);
            if (tally > 0 && tally < NAN_MARK) unknown |= UNKNOWN << 16 * e;
          }
          word = finish(t, pair).word[0] | unknown;
        }
      }
    });
  }

 private:
  // A NaN counts 2 or a little more, and all the infinities of a window less than that.
  static constexpr float NAN_MARK = 2;
  static constexpr u32 NAN_MARKS = 0x40004000, INFINITY_MARKS = 0x04000400;

  // Returns the marks of a word's wild halves, and leaves zeros for them.
  static DEV u32 take_wild(u32& word) {
    const u32 wild = Halves::from(word, INFINITE), nans = Halves::reaching(word, INFINITE + 1) >> 1 & NAN_MARKS;
    word &= ~wild;
    return nans | (wild & INFINITY_MARKS);
  }

  // Along x, of the lane's weight in a piece of a band.
  static DEV int tap_of(int piece) { return piece * 4 + threadIdx.x % 4 - threadIdx.x % 32 / 8; }
  static DEV u32 band_word(float weight) { return narrow_pair<TYPE, false>(weight, 0) << threadIdx.x / 4 % 2 * 16; }

  static DEV void add_line(float* sums, const u32 (&a)[PIECES][2], const u32 (&band)[PIECES]) {
    warp_multiply<TYPE>(sums, {a[0][0], a[0][1], a[1][0], a[1][1]}, {band[0], band[1]});
    if constexpr (PIECES == 3) warp_multiply_half<TYPE>(sums, a[2][0], a[2][1], band[2]);
  }

  u32 bands[KERNEL_Z * KERNEL_Y][PIECES];
  float biases[2], scales[2];
};

// One output by its definition, from the word of its first input.
DEV Bits<2> exact_output(const Tensors& t, const u32* inputs, const Point& p, int channel) {
  float sum = 0;
#pragma unroll 1
  for (int line = 0; line < KERNEL_Z * KERNEL_Y; ++line) {
#pragma unroll
    for (int x = 0; x < KERNEL_X; ++x) {
      const u32 word = inputs[line / KERNEL_Y * Inputs::PLANE + line % KERNEL_Y * Inputs::LINE + x];
      sum = fmaf(widen<TYPE>(Bits<4>{word >> channel % 2 * 16}, 0), weight_at(t, line, x, channel), sum);
    }
  }
  const float residual = RESIDUAL ? load_any(TYPE, t.residual, offset_of(p, t.residual_strides) + channel) : 0;
  return finish(t, {with_bias(t, sum, channel) + residual});
}

template <bool WILD>
DEV void store_outputs(const Tensors& t, const u32* inputs, const u32* outputs, const Point& corner, int channel) {
  const char* const start = advance(t.y, offset_of(corner, t.y_strides) + channel);
#pragma unroll(WILD ? 1 : 4)
  for (u32 index = threadIdx.x; index < TILE_Z * Outputs::COLUMNS; index += THREADS) {
    const u32 column = index % Outputs::COLUMNS;
    const Point own = moved(Outputs::pixel_of(column), {0, int(index / Outputs::COLUMNS)}), p = moved(corner, own);
    const bool ok = is_in_plane(p, t.out, channel) & (p.z < t.out[0]);
    const auto word = [&](int pair) {
      return outputs[Outputs::word_of(column) + own.z * Outputs::PLANE + pair * Outputs::PAIR];
    };
    const Bits<16> unit = {word(0), word(1), word(2), word(3)};
    char* const to = advance(start, near_offset(own, t.y_strides));
    const auto unknowns = [&](int pair) { return unit.word[pair] & Halves::reaching(unit.word[pair], 0x7fff) & SIGNS; };
    const bool known = !WILD || (unknowns(0) | unknowns(1) | unknowns(2) | unknowns(3)) == 0;
    store_if(ok & known, to, unit);  // y may be the residual, which `exact_output` reads
    if (known || !ok) continue;
    const u32* const first =
        inputs + index % 2 * 4 * Inputs::PAIR + own.z * Inputs::PLANE + own.y * Inputs::LINE + own.x;
#pragma unroll 1
    for (int e = 0; e < 8; ++e) {
      const u32 half = word(e / 2) >> e % 2 * 16 & 0xffff;
      store_if(true, to + 2 * e,
               half == UNKNOWN ? exact_output(t, first + e / 2 * Inputs::PAIR, p, channel + e) : Bits<2>{half});
    }
  }
}

KERNEL __launch_bounds__(THREADS, 2) ENTRY(run)(const __grid_constant__ BandedArguments a) {
  extern __shared__ u32 inputs[];
  u32* const outputs = inputs + PAIRS * Inputs::PAIR;
  const Tensors& t = a.tensors;
  const int pair = threadIdx.x / 32, first_channel = blockIdx.x % SLICES * 2 * PAIRS,
            channel = first_channel + threadIdx.x % 2 * 8;
  follow_previous_kernel();
  const Bands bands(t, first_channel + 2 * pair);
  for (u32 tile = blockIdx.x / SLICES; tile < a.tile_count; tile += gridDim.x / SLICES) {
    const Point index = unflatten(tile, a.tiles),
                corner = {index.n, index.z * TILE_Z, index.y * TILE_Y, index.x * TILE_X};
    // Every prologue that a layer can have keeps 0.
    static_assert(!MASKS);
    u32 wild = 0;
    fill<Inputs>(inputs, t.x, t.x_strides, t.in, moved(corner, {0, -t.shift[0], -t.shift[1], -t.shift[2]}), channel,
                 [&](u32 word) {
                   word = transform_pair(t, word);
                   wild |= Halves::reaching(word, INFINITE);
                   return word;
                 });
    if constexpr (RESIDUAL)
      fill<Outputs>(outputs, t.residual, t.residual_strides, t.out, corner, channel, [](u32 word) { return word; });
    const auto compute = [&](auto is_wild) {
#pragma unroll 1
      for (u32 quad = 0; quad < TILE_Z * QUADS; quad += 16)
        bands.multiply<is_wild.value>(t, inputs + pair * Inputs::PAIR, outputs + pair * Outputs::PAIR, quad);
      __syncthreads();
      store_outputs<is_wild.value>(t, inputs, outputs, corner, channel);
    };
    __syncthreads_or(wild & SIGNS) ? compute(Int<1>()) : compute(Int<0>());
    __syncthreads();
  }
}

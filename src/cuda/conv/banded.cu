// Depthwise layers with large kernels on tensor cores, where each line of taps is a banded matrix.
//
// A warp has one pair of channels, which is one word of a pixel. A row of its product is a quad of outputs along x: the
// depth runs over the PIECES quads of inputs that those read, and the columns over the four outputs, both by [pixel]
// [channel]. About a third of the multiplications are real, which is still three times what the CUDA cores do.
// The 16 rows are quads of several planes. They walk down y together, so a line is loaded once for all KERNEL_Y taps.
//
// A block keeps 16 channels, and so its weights stay in registers from tile to tile. In shared memory each pair has its
// own array, for the tile's inputs and for its outputs. The zeros of a band turn an infinity or a NaN into NaNs beside
// it, so every output that is NaN is computed again.
// Constants: KERNEL_*, TILE_*, CHANNELS, RESIDUAL.
#include "cuda/device/dense_pack.cuh"
#include "cuda/device/prologue.cuh"
#include "cuda/device/warp.cuh"

constexpr int PAIRS = 8, THREADS = PAIRS * 32, SLICES = (CHANNELS + 2 * PAIRS - 1) / (2 * PAIRS);
constexpr int PIECES = (KERNEL_X + 2) / 4 + 1, QUADS = TILE_X / 4;

// The words of all pairs for a box of pixels. Two planes, or two units of 8 channels, lie half of the banks apart.
template <int Z, int Y, int X>
struct Box {
  static constexpr int LINE = X, PLANE = banded_plane_words(Y * X), PAIR = banded_pair_words(Z, Y*X),
                       UNITS = Z * Y * X * 2;

  // The index-th unit's pixel, and its first word.
  static DEV Point pixel_of(u32 index) {
    return {0, int(index / 2 / X / Y), int(index / 2 / X % Y), int(index / 2 % X)};
  }
  static DEV int word_of(u32 index) {
    const Point p = pixel_of(index);
    return index % 2 * 4 * PAIR + p.z * PLANE + p.y * LINE + p.x;
  }
};
using Inputs = Box<TILE_Z + KERNEL_Z - 1, TILE_Y + KERNEL_Y - 1, TILE_X + 4 * (PIECES - 1)>;
using Outputs = Box<TILE_Z, TILE_Y, TILE_X>;

DEV Point moved(const Point& corner, const Point& by) {
  return {corner.n, corner.z + by.z, corner.y + by.y, corner.x + by.x};
}

DEV bool is_inside(const Point& p, const int (&extents)[3], int channel) {
  return within(p.z, extents[0]) & within(p.y, extents[1]) & within(p.x, extents[2]) & (channel < CHANNELS);
}

// Within a box, which the host has seen to span less than 2^31 elements.
DEV int near_offset(const Point& p, const Strides& s) { return p.z * int(s.z) + p.y * int(s.y) + p.x * int(s.x); }

// Fills a box with `change` of each word of a tensor, and with zeros outside it. `channel` is the thread's own first.
template <class Words, class Change>
DEV void fill(u32* words, const void* tensor, const Strides& strides, const int (&extents)[3], const Point& corner,
              int channel, Change change) {
  constexpr int BATCH = 8;  // loads in flight
  const char* const start = advance(tensor, offset_of(corner, strides) + channel);
#pragma unroll 1
  for (u32 first = threadIdx.x; first < Words::UNITS; first += BATCH * THREADS) {
    Bits<16> units[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const Point own = Words::pixel_of(first + i * THREADS), p = moved(corner, own);
      units[i] = load_if<16>(first + i * THREADS < Words::UNITS && is_inside(p, extents, channel),
                             advance(start, near_offset(own, strides)));
    }
#pragma unroll
    for (int i = 0; i < BATCH * 4; ++i) {
      const u32 index = first + i / 4 * THREADS;
      if (index < Words::UNITS) words[Words::word_of(index) + i % 4 * Words::PAIR] = change(units[i / 4].word[i % 4]);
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
    const int lane = threadIdx.x % 32, own = lane / 4 % 2;
#pragma unroll
    for (int i = 0; i < KERNEL_Z * KERNEL_Y * PIECES; ++i) {
      const int x = i % PIECES * 4 + lane % 4 - lane / 8;
      const float weight = within(x, KERNEL_X) ? weight_at(t, i / PIECES, x, channel + own) : 0;
      bands[i / PIECES][i % PIECES] = narrow_pair<TYPE, false>(own == 0 ? weight : 0, own == 0 ? 0 : weight);
    }
#pragma unroll
    for (int e = 0; e < 2; ++e)
      biases[e] = packed_at(t, 0, channel + e), scales[e] = W_SCALE ? packed_at(t, 1, channel + e) : 1;
  }

  // Computes the quads from `first_quad` on. Their words in `outputs` hold the residual, if there is one.
  DEV void multiply(const Tensors& t, const u32* inputs, u32* outputs, u32 first_quad) const {
    const u32* from[2];
    u32* to[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const u32 quad = first_quad + h * 8 + threadIdx.x % 32 / 4, x = quad % QUADS * 4 + threadIdx.x % 4;
      from[h] = inputs + quad / QUADS * Inputs::PLANE + x;
      to[h] = outputs + quad / QUADS * Outputs::PLANE + x;
    }
    float sums[TILE_Y][4] = {};
    static_for<TILE_Y + KERNEL_Y - 1>([&](auto line) {
      constexpr int y = line.value, done = y - (KERNEL_Y - 1);
#pragma unroll
      for (int z = 0; z < KERNEL_Z; ++z) {
        u32 a[PIECES][2];
#pragma unroll
        for (int i = 0; i < PIECES * 2; ++i)
          a[i / 2][i % 2] = from[i % 2][z * Inputs::PLANE + y * Inputs::LINE + i / 2 * 4];
#pragma unroll
        for (int out = most(done, 0); out <= least(y, TILE_Y - 1); ++out) {
          const u32(&band)[PIECES] = bands[z * KERNEL_Y + y - out];
          warp_multiply<TYPE>(sums[out], {a[0][0], a[0][1], a[1][0], a[1][1]}, {band[0], band[1]});
          if constexpr (PIECES == 3) warp_multiply_half<TYPE>(sums[out], a[2][0], a[2][1], band[2]);
        }
      }
      if constexpr (done >= 0) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          u32& word = to[h][done * Outputs::LINE];
          float pair[2];
#pragma unroll
          for (int e = 0; e < 2; ++e) {
            pair[e] = fmaf(sums[done][2 * h + e], scales[e], biases[e]);
            if constexpr (RESIDUAL) pair[e] += widen<TYPE>(Bits<4>{word}, e);
          }
          word = finish(t, pair).word[0];
        }
      }
    });
  }

 private:
  u32 bands[KERNEL_Z * KERNEL_Y][PIECES];
  float biases[2], scales[2];
};

// One output by its definition, from the word of its first input. It ends early once the sum is NaN.
DEV Bits<2> exact_output(const Tensors& t, const u32* inputs, const Point& p, int channel) {
  float sum = 0;
#pragma unroll 1
  for (int line = 0; line < KERNEL_Z * KERNEL_Y && sum == sum; ++line) {
#pragma unroll
    for (int x = 0; x < KERNEL_X; ++x) {
      const u32 word = inputs[line / KERNEL_Y * Inputs::PLANE + line % KERNEL_Y * Inputs::LINE + x];
      sum = fmaf(widen<TYPE>(Bits<4>{word >> channel % 2 * 16}, 0), weight_at(t, line, x, channel), sum);
    }
  }
  const float residual = RESIDUAL ? load_any(TYPE, t.residual, offset_of(p, t.residual_strides) + channel) : 0;
  return finish(t, {with_bias(t, sum, channel) + residual});
}

DEV void store_outputs(const Tensors& t, const u32* inputs, const u32* outputs, const Point& corner, int channel) {
  constexpr u32 SIGNS = 0x80008000, NANS = (format_of(TYPE).infinity + 1) * 0x10001;
  const char* const start = advance(t.y, offset_of(corner, t.y_strides) + channel);
#pragma unroll 2
  for (u32 index = threadIdx.x; index < Outputs::UNITS; index += THREADS) {
    const Point own = Outputs::pixel_of(index), p = moved(corner, own);
    if (!is_inside(p, t.out, channel)) continue;
    const auto word = [&](int pair) { return outputs[Outputs::word_of(index) + pair * Outputs::PAIR]; };
    const auto nans_in = [](u32 pair) { return ((pair | SIGNS) - NANS) & SIGNS; };
    const Bits<16> unit = {word(0), word(1), word(2), word(3)};
    char* const to = advance(start, near_offset(own, t.y_strides));
    if ((nans_in(unit.word[0]) | nans_in(unit.word[1]) | nans_in(unit.word[2]) | nans_in(unit.word[3])) == 0) {
      store_if(true, to, unit);
      continue;
    }
    const u32* const first =
        inputs + index % 2 * 4 * Inputs::PAIR + own.z * Inputs::PLANE + own.y * Inputs::LINE + own.x;
#pragma unroll 1
    for (int e = 0; e < 8; ++e) {
      const u32 half = word(e / 2) >> e % 2 * 16 & 0xffff;
      store_if(true, to + 2 * e,
               nans_in(half) != 0 ? exact_output(t, first + e / 2 * Inputs::PAIR, p, channel + e) : Bits<2>{half});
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
    fill<Inputs>(inputs, t.x, t.x_strides, t.in, moved(corner, {0, -t.shift[0], -t.shift[1], -t.shift[2]}), channel,
                 [&](u32 word) { return transform_pair(t, word); });
    if constexpr (RESIDUAL)
      fill<Outputs>(outputs, t.residual, t.residual_strides, t.out, corner, channel, [](u32 word) { return word; });
    __syncthreads();
#pragma unroll 1
    for (u32 quad = 0; quad < TILE_Z * QUADS; quad += 16)
      bands.multiply(t, inputs + pair * Inputs::PAIR, outputs + pair * Outputs::PAIR, quad);
    __syncthreads();
    store_outputs(t, inputs, outputs, corner, channel);
    __syncthreads();
  }
}

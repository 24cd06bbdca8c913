// Direct convolution on the CUDA cores, for depthwise layers, small groups and thin layers.
//
// A thread holds TILE_Y x TILE_X outputs of LANES channels in registers. It loads each input of their window once, from
// global memory through the L1 cache, and applies every tap to it. The loops over x and y are unrolled from the host's
// tables, which already hold the stride, the dilation and the phases:
//   SOURCE_X[output][tap]   which of the WINDOW_X inputs it reads, or -1
//   OFFSET_X[input]         that input's place from the tile's first
// Tiles come in SPREAD_X interleaved ones, so that a dilated kernel's outputs share their inputs. z is a run-time loop,
// and so is y unless UNROLL_Y.
//
// A sum has at most MOST_TERMS terms. A quantised layer is summed in fp32 too, which is exact for the few terms that
// the host allows.
//
// A thread's channels are of INPUT_LANES groups. If those are several, each has one input channel.
// CHANNELS_FASTEST says which way adjacent threads go. X_RUN and Y_RUN: the channels are one load, or one store.
// X_STEP and Y_STEP: the strides along x where they do not change with the image, else 0.
#include "cuda/device/dense_pack.cuh"
#include "cuda/device/prologue.cuh"
#include "cuda/device/totals.cuh"

constexpr int CHANNELS = GROUPS * COUT, VECTORS = CHANNELS / LANES, TAPS = KERNEL_Z * KERNEL_Y * KERNEL_X;
constexpr int TAPS_Y = UNROLL_Y ? KERNEL_Y : 1;

constexpr bool LONG_SUMS = MOST_TERMS > PLAIN_TERMS;

using Sums = float[TILE_Y][TILE_X][LANES];

DEV i64 x_step(const Tensors& t) { return X_STEP ? X_STEP : t.x_strides.x; }

// The input that `tap` brings to `output`, or -1.
template <int STRIDE, int DILATION, int PAD>
DEV int source(int output, int tap) {
  if constexpr (!TRANSPOSED) return output * STRIDE + tap * DILATION - PAD;
  const int scaled = output + PAD - tap * DILATION;
  return scaled % STRIDE == 0 ? scaled / STRIDE : -1;
}

template <int TILE, int SPREAD>
DEV int first_output(u32 tile) {
  return tile / SPREAD * TILE * SPREAD + tile % SPREAD;
}

template <int STRIDE>
DEV int first_input(int output) {
  return TRANSPOSED ? output / STRIDE : output * STRIDE;
}

DEV void load_floats(float (&values)[LANES], const float* from) {
  constexpr int RUN = gcd(LANES, 4);
#pragma unroll
  for (int i = 0; i < LANES; i += RUN) {
    const auto bits = load_if<RUN * 4>(true, from + i);
#pragma unroll
    for (int e = 0; e < RUN; ++e) values[i + e] = widen<kFloat32>(bits, e);
  }
}

// Every index is a constant from the start: left to loop unrolling, this takes many times as long to compile.
DEV void apply_row(float (&sums)[TILE_X][LANES], const float (&inputs)[WINDOW_X][INPUT_LANES],
                   const float (&weights)[KERNEL_X][LANES]) {
  static_for<KERNEL_X * TILE_X * LANES>([&](auto index) {
    constexpr int e = index.value % LANES, ox = index.value / LANES % TILE_X, jx = index.value / LANES / TILE_X,
                  from = SOURCE_X[ox * KERNEL_X + jx];
    if constexpr (from >= 0)
      sums[ox][e] = __fmaf_rn(inputs[from][e * INPUT_LANES / LANES], weights[jx][e], sums[ox][e]);
  });
}

// Applies the unrolled taps to the window whose first input is at (y, x) of `plane`.
DEV void accumulate(Sums& sums, const Tensors& t, const char* plane, int y, int x, const float* filter) {
  float weights[TAPS_Y][KERNEL_X][LANES];
  static_for<TAPS_Y * KERNEL_X>(
      [&](auto j) { load_floats(weights[j.value / KERNEL_X][j.value % KERNEL_X], filter + j.value * CHANNELS); });
  static_for<WINDOW_Y>([&](auto row) {
    constexpr int dy = OFFSET_Y[row.value];
    const char* line = advance(plane, (y + dy) * t.x_strides.y + x * x_step(t));
    float inputs[WINDOW_X][INPUT_LANES];
    static_for<WINDOW_X>([&](auto column) {
      constexpr int dx = OFFSET_X[column.value];
      const bool ok = within(y + dy, t.in[1]) & within(x + dx, t.in[2]);
#pragma unroll
      for (int i = 0; i < INPUT_LANES; i += X_RUN) {
        const auto bits = load_if<X_RUN * SIZE>(ok, advance(line, dx * x_step(t) + i * t.x_strides.c), padding_word(t));
#pragma unroll
        for (int e = 0; e < X_RUN; ++e)
          inputs[column.value][i + e] = QUANTIZED ? centred_input(t, bits, e) : prepare(t, widen<TYPE>(bits, e), ok);
      }
    });
    static_for<TILE_Y * TAPS_Y>([&](auto pair) {
      constexpr int oy = pair.value / TAPS_Y, jy = pair.value % TAPS_Y;
      if constexpr (SOURCE_Y[pair.value] == decltype(row)::value) apply_row(sums[oy], inputs, weights[jy]);
    });
  });
}

// Leaves each output activated but not yet rounded; an integer output, as its bits.
DEV void complete(Sums& sums, const Tensors& t, const Point& p, int channel, const float* packed) {
  const Strides& s = t.residual_strides;
  const char* corner = advance<Y_SIZE>(t.residual, offset_of(p, s) + channel_offset<Y_BLOCK>(channel, s, s.c));
  float biases[LANES], multipliers[LANES];
  if constexpr (MULTIPLIED) load_floats(biases, packed), load_floats(multipliers, packed + CHANNELS);
#pragma unroll
  for (int i = 0; i < TILE_Y * TILE_X * LANES; ++i) {
    const int oy = i / LANES / TILE_X, ox = i / LANES % TILE_X, e = i % LANES, dy = oy * SPREAD_Y, dx = ox * SPREAD_X;
    float& sum = sums[oy][ox][e];
    float residual = 0;
    if constexpr (RESIDUAL) {
      residual = widen<Y_TYPE>(load_if<Y_SIZE>(p.y + dy < t.out[1] && p.x + dx < t.out[2],
                                               advance<Y_SIZE>(corner, dy * s.y + dx * s.x + e * s.c)),
                               0);
    }
    if constexpr (QUANTIZED) {
      sum = __uint_as_float(dequantize_with_bias(t, sum, biases[e], multipliers[e], residual));
    } else {
      if constexpr (W_SCALE) sum = __fmaf_rn(sum, multipliers[e], biases[e]);
      if constexpr (RESIDUAL) sum += residual;
    }
    if constexpr (!INTEGER_OUTPUT) sum = scale_and_activate(t, sum);
  }
}

template <int N>
DEV Bits<N * Y_SIZE> round(const Tensors& t, const float (&run)[N]) {
  if constexpr (INTEGER_OUTPUT) {
    u32 values[N];
#pragma unroll
    for (int e = 0; e < N; ++e) values[e] = __float_as_uint(run[e]);
    return finish_quantized(t, values);
  } else {
    return narrow<Y_TYPE>(run);
  }
}

// Stores one channel's line of the tile as aligned runs of RUN pixels or, failing that, of two. Returns false if it
// cannot.
template <int RUN>
DEV bool store_along_x(const float (&sums)[TILE_X][LANES], int lane, const Tensors& t, char* line, bool ok) {
  if constexpr (RUN == 1) {
    return false;
  } else {
    if (u64(line) % (RUN * Y_SIZE) != 0) return store_along_x<(RUN > 2 ? 2 : 1)>(sums, lane, t, line, ok);
#pragma unroll
    for (int ox = 0; ox < TILE_X; ox += RUN) {
      float run[RUN];
#pragma unroll
      for (int e = 0; e < RUN; ++e) run[e] = sums[ox + e][lane];
      store_if(ok, advance<Y_SIZE>(line, ox), round(t, run));
    }
    return true;
  }
}

DEV void store(const Sums& sums, const Tensors& t, const Point& p, int channel) {
  constexpr int ALONG_X = Y_STEP == 1 && SPREAD_X == 1 ? gcd(TILE_X, 16 / Y_SIZE) : 1;
  const Strides& s = t.y_strides;
#pragma unroll
  for (int oy = 0; oy < TILE_Y; ++oy) {
    const bool row_inside = p.y + oy * SPREAD_Y < t.out[1];

#pragma unroll
    for (int lane = 0; lane < LANES; lane += Y_RUN) {
      char* line = advance<Y_SIZE>(
          t.y, offset_of(p, s) + oy * SPREAD_Y * s.y + channel_offset<Y_BLOCK>(channel, s, s.c) + lane * s.c);
      if (p.x + TILE_X <= t.out[2] && store_along_x<ALONG_X>(sums[oy], lane, t, line, row_inside)) continue;
#pragma unroll
      for (int ox = 0; ox < TILE_X; ++ox) {
        float run[Y_RUN];
#pragma unroll
        for (int e = 0; e < Y_RUN; ++e) run[e] = sums[oy][ox][lane + e];
        store_if(row_inside && p.x + ox * SPREAD_X < t.out[2],
                 advance<Y_SIZE>(line, ox * SPREAD_X * (Y_STEP ? Y_STEP : s.x)), round(t, run));
      }
    }
  }
}

KERNEL __launch_bounds__(128, RESIDENT_BLOCKS) ENTRY(run)(const __grid_constant__ DirectArguments a) {
  const Tensors& t = a.tensors;
  const u32 thread = blockIdx.x * 128 + threadIdx.x;
  Point p = unflatten(CHANNELS_FASTEST ? thread / VECTORS : thread, a.tiles);
  const int channel = (CHANNELS_FASTEST ? thread : u32(p.n)) % VECTORS * LANES;
  if (!CHANNELS_FASTEST) p.n = u32(p.n) / VECTORS;
  p.y = first_output<TILE_Y, SPREAD_Y>(p.y);
  p.x = first_output<TILE_X, SPREAD_X>(p.x);
  follow_previous_kernel();
  if (thread >= a.threads) return;

  const float* packed = reinterpret_cast<const float*>(t.packed) + channel;
  Sums sums = {};
  if constexpr (!MULTIPLIED) load_floats(sums[0][0], packed);
#pragma unroll
  for (int i = LANES; i < TILE_Y * TILE_X * LANES; ++i)
    sums[i / LANES / TILE_X][i / LANES % TILE_X][i % LANES] = sums[0][0][i % LANES];

  using Earlier = Totals<LONG_SUMS ? TILE_Y * TILE_X * LANES : 0>;
  Earlier::Room room;
  Earlier totals(room);
  u32 windows = 0;
  const Strides& s = t.x_strides;
  const char* image = advance(t.x, p.n * s.n);
#pragma unroll 1
  for (int jz = 0; jz < KERNEL_Z; ++jz) {
    const int z = source<STRIDE_Z, DILATION_Z, PAD_Z>(p.z, jz);
    if (!within(z, t.in[0])) continue;
#pragma unroll 1
    for (int jy = 0; jy < KERNEL_Y; jy += TAPS_Y) {
      const int y = UNROLL_Y ? first_input<STRIDE_Y>(p.y) : source<STRIDE_Y, DILATION_Y, PAD_Y>(p.y, jy);
      if (!UNROLL_Y && !within(y, t.in[1])) continue;
#pragma unroll 1
      for (int c = 0; c < CIN; ++c) {
        if (windows++ % most(RUNNING_TERMS / (TAPS_Y * KERNEL_X), 1) == 0) totals.take_from(sums);
        accumulate(sums, t, advance(image, z * s.z + channel_offset<X_BLOCK>(channel / COUT * CIN + c, s, s.c)), y,
                   first_input<STRIDE_X>(p.x),
                   packed + i64(LEADING_ROWS + c * TAPS + (jz * KERNEL_Y + jy) * KERNEL_X) * CHANNELS);
      }
    }
  }
  totals.add_to(sums);
  complete(sums, t, p, channel, packed);
  store(sums, t, p, channel);
}

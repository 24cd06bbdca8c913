// The columns of the matrix product, and how an accumulator fragment begins and ends.
//
// A column is an output channel in one phase: [phase][channel] or, so that a channels-first output gets contiguous
// stores, [phase / INNER][channel][phase % INNER] with INNER = OUT_STEP_X. A tile is PANELS panels of PANEL columns.
//
// A fragment is the 16 rows that a warp holds, in the layout that mma and wgmma share: register 4j + 2h + e is row
// lane / 4 + 8h, column 8j + 2 * (lane % 4) + e. The packer permutes columns so that each thread's values come in runs
// of RUN that are adjacent in y; one store writes a run, with no shuffle.
//
// A channels-first output needs more. With ACROSS, the two panels are the two x phases of the same channels, so that
// each keeps its own taps and a run takes one value from either. With PAIRED there are no x phases, and neighbouring
// rows, which are neighbouring pixels, trade values so that a store covers two.
//
// Constants: CIN and COUT channels in each of GROUPS groups, OUT_STEP_*, INNER, PANEL, PANELS, RUN, RESIDUAL_RUN (0 for
// no residual, else 1 or RUN), Y_UNIT (y's channel stride is 1), DEPTH of the reduction for one tap, ROW_BYTES of it in
// a chunk, the OPERAND type, SLOTS in one group's tiles, ONE_CLASS.
#pragma once

#include "cuda/device/quantized.cuh"
#include "cuda/device/tail.cuh"

using Sum = Either<QUANTIZED, u32, float>::Type;

// In fp8 each column's weights have been scaled, which its multiplier undoes.
constexpr bool FP8 = OPERAND == kFloat8, MULTIPLIES_FLOATS = W_SCALE || FP8;

constexpr int COLUMNS = OUT_STEP_Z * OUT_STEP_Y * OUT_STEP_X * COUT, TILE_COLUMNS = PANEL * PANELS;
constexpr int COLUMN_TILES = (COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS;
constexpr int UNIT = 16 / bytes_of(OPERAND);  // elements in 16 bytes
constexpr int ROW_UNITS = ROW_BYTES / 16, CHUNK = ROW_UNITS * UNIT, CHUNKS = (DEPTH + CHUNK - 1) / CHUNK;

// Packed weights: [group][tile][slot][chunk] of blocks [unit][column][16 bytes], which is wgmma's unswizzled layout.
// Then arrays [group][tile][column] of 32 bits: what the sums start from and, if MULTIPLIED or FP8, the multipliers and
// a float bias. The input is padded with its zero point, so a quantised sum starts from the bias less that times all
// weights. An int32 bias that could make its sum wrap stands in the float bias's place as well. In fp8 the
// bits of each column's largest weight come last.
enum { kStarts, kMultipliers, kBiases, kLargestWeights };
constexpr int BLOCK_BYTES = PANEL * ROW_BYTES;
constexpr i64 WEIGHT_BYTES = i64(GROUPS) * SLOTS * CHUNKS * BLOCK_BYTES;

constexpr i64 ALL_COLUMNS = i64(GROUPS) * COLUMN_TILES * TILE_COLUMNS;

DEV bool reads_given_weights(const Tensors& t) {
#ifdef MAY_READ_GIVEN
  return t.packed == nullptr;
#else
  return false;
#endif
}

struct ColumnTile {
  int group, tile, tile_class;
  i64 weights;  // bytes into the packed weights
};

DEV ColumnTile column_tile(u32 index, const TileClasses& classes) {
  const int group = GROUPS == 1 ? 0 : index / COLUMN_TILES, tile = index % COLUMN_TILES;
  const int before = ONE_CLASS ? tile * (SLOTS / COLUMN_TILES) : classes.slots_before[tile];
  return {group, tile, ONE_CLASS ? 0 : classes.of_tile[tile], (i64(group) * SLOTS + before) * CHUNKS * BLOCK_BYTES};
}

// The column of the layer that column `a` of the product computes.
DEV u32 permuted(u32 a) {
  const u32 quad = a % 8 / 2;
  u32 i = a / 8 * 2 + a % 2;
  if (ACROSS) i = a / TILE_COLUMNS * (TILE_COLUMNS / 4) + i % (PANEL / 4) * 2 + a / PANEL % 2;
  return i / RUN * 4 * RUN + quad * RUN + i % RUN;
}

struct Column {
  int channel, z, y, x;
  bool real;
};

DEV Column decode_column(u32 j) {
  const u32 phase = j / (COUT * INNER) * INNER + j % INNER;
  return {int(j / INNER % COUT), int(OUT_STEP_Z == 1 ? 0 : phase / (OUT_STEP_Y * OUT_STEP_X)),
          int(phase / OUT_STEP_X % OUT_STEP_Y), int(phase % OUT_STEP_X), COLUMNS % TILE_COLUMNS == 0 || j < COLUMNS};
}

// WIDTH columns from `first`, a multiple of WIDTH, for the thread's two rows.
template <int WIDTH>
class Fragment {
 public:
  // `positions` are input-side positions q. A row that stands for no pixel has n = -1.
  DEV Fragment(const Tensors& t, int group, u32 first, const Point (&positions)[2]) : t(t), group(group), first(first) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Point& q = positions[h];
      pixel[h] = {q.n, q.z * OUT_STEP_Z - t.shift[0], q.y * OUT_STEP_Y - t.shift[1], q.x * OUT_STEP_X - t.shift[2]};
    }
  }

  // Sets the sums to all that can be added ahead of the products, which hides its loads; to zero unless `ok`.
  DEV void begin(Sum (&sums)[WIDTH / 2], bool ok = true) const {
    // If a branch set the sums themselves, ptxas would run wgmma's products one at a time.
    u32 starts[WIDTH / 4];
    reads_given_weights(t) ? load_bias(starts, ok) : load_starts(starts, ok);
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i) set_bits(sums[i], starts[i / 4 * 2 + i % 2]);
    if constexpr (!QUANTIZED && !MULTIPLIES_FLOATS) add_residual(sums, ok);
    if constexpr (MULTIPLIES_FLOATS) prefetch_residual();
  }

  // The epilogue. Every sum of every kernel leaves through here, and may be changed in place.
  DEV void store(Sum (&sums)[WIDTH / 2]) const {
    if constexpr (MULTIPLIES_FLOATS) multiply_and_add(sums);
    const i64 channel_stride = Y_UNIT ? 1 : t.y_strides.c;
    // PAIRED: a thread of an even row stores for it and the next; one of an odd row for its second and the one before.
    const bool odd = threadIdx.x & 4;
    const Point pair = odd ? Point{pixel[1].n, pixel[1].z, pixel[1].y, pixel[1].x - 1} : pixel[0];
    float multipliers[RUN];
    if constexpr (QUANTIZED) load_constants(multipliers, kMultipliers, 0);
    if constexpr (INT_BIAS) make_totals(sums);
#ifdef TAIL
    Tail next;
    next.load(t, group * COUT + column(0, 0).channel);
#endif
#pragma unroll
    for (int i = 0; i < WIDTH / 4; i += RUN) {
      const Column c = column(4 * i, 0);
      Sum runs[2][RUN];
      take_runs(runs, sums, i, multipliers);
      // A load cannot pass a store, so the next run's go ahead of this one's.
      if (QUANTIZED && i + RUN < WIDTH / 4) load_constants(multipliers, kMultipliers, i + RUN);
#ifdef TAIL
      const Tail tail = next;
      if (i + RUN < WIDTH / 4) next.load(t, group * COUT + column(4 * (i + RUN), 0).channel);
#pragma unroll
      for (int h = 0; h < 2; ++h)
        tail.store(t, inside(pixel[h], c), address(t.y, t.y_strides, channel_stride, pixel[h], c), runs[h]);
#else
      if constexpr (PAIRED) {
        const u32 mine = round({runs[0][0], runs[1][0]}).word[0];
        const Bits<4> bits = {__byte_perm(mine, __shfl_xor_sync(~0u, mine, 4), odd ? 0x3276 : 0x5410)};
        store_if(inside(pair, c), address(t.y, t.y_strides, channel_stride, pair, c), bits);
      } else {
#pragma unroll
        for (int h = 0; h < 2; ++h)
          store_if(inside(pixel[h], c), address(t.y, t.y_strides, channel_stride, pixel[h], c), round(runs[h]));
      }
#endif
    }
  }

 private:
  static DEV void set_bits(u32& sum, u32 bits) { sum = bits; }
  static DEV void set_bits(float& sum, u32 bits) { sum = __uint_as_float(bits); }

  DEV void load_starts(u32 (&starts)[WIDTH / 4], bool ok) const {
#pragma unroll
    for (int j = 0; j < WIDTH / 8; ++j) {
      const Bits<8> pair = load_if<8>(ok, constants(kStarts) + 8 * j);
      starts[2 * j] = pair.word[0], starts[2 * j + 1] = pair.word[1];
    }
  }

  DEV void load_bias(u32 (&starts)[WIDTH / 4], bool ok) const {
#ifdef MAY_READ_GIVEN
#pragma unroll
    for (int i = 0; i < WIDTH / 4; i += RUN) {
      const Column c = column(4 * i, 0);
      const auto run = load_if<RUN * SIZE>(ok && c.real && t.bias != nullptr, advance(t.bias, c.channel));
#pragma unroll
      for (int e = 0; e < RUN; ++e) starts[i + e] = __float_as_uint(widen<TYPE>(run, e));
    }
#endif
  }

  // The thread's first two columns in one of the arrays behind the weights. Its next two are 8 further on.
  DEV const float* constants(int array) const {
    return reinterpret_cast<const float*>(t.packed + WEIGHT_BYTES) + array * ALL_COLUMNS +
           i64(group) * COLUMN_TILES * TILE_COLUMNS + first + threadIdx.x % 4 * 2;
  }

  // Those of the run that starts at the thread's i-th column.
  DEV void load_constants(float (&run)[RUN], int array, int i) const {
    constexpr int TOGETHER = ACROSS || RUN == 1 ? 1 : 2;
#pragma unroll
    for (int e = 0; e < RUN; e += TOGETHER) {
      const auto bits = load_if<TOGETHER * 4>(true, constants(array) + slot(i + e, 0) / 4 * 8 + slot(i + e, 0) % 2);
#pragma unroll
      for (int j = 0; j < TOGETHER; ++j) run[e + j] = widen<kFloat32>(bits, j);
    }
  }

  // Calls take(e, the residual's element) for the run that starts at the thread's i-th column.
  template <class Take>
  DEV void for_residual(int i, int h, bool ok, Take take) const {
    constexpr int LOADED = most(RESIDUAL_RUN, 1);
#pragma unroll
    for (int e = 0; e < RUN; e += LOADED) {
      const Column c = column(4 * i, e);
      const auto bits = load_if<LOADED * Y_SIZE>(
          ok && inside(pixel[h], c), address(t.residual, t.residual_strides, t.residual_strides.c, pixel[h], c));
#pragma unroll
      for (int j = 0; j < LOADED; ++j) take(e + j, widen<Y_TYPE>(bits, j));
    }
  }

  DEV void add_residual(Sum (&sums)[WIDTH / 2], bool ok) const {
    if constexpr (RESIDUAL_RUN > 0) {
#pragma unroll
      for (int i = 0; i < WIDTH / 4; i += RUN) {
#pragma unroll
        for (int h = 0; h < 2; ++h) for_residual(i, h, ok, [&](int e, float value) { sums[slot(i + e, h)] += value; });
      }
    }
  }

  DEV void prefetch_residual() const {
    if constexpr (RESIDUAL_RUN > 1) {
#pragma unroll
      for (int i = 0; i < WIDTH / 2; i += RUN) {
        const Column c = column(i / RUN / 2 * 4 * RUN, 0);
        const Point& p = pixel[i / RUN % 2];
        if (inside(p, c)) prefetch(address(t.residual, t.residual_strides, t.residual_strides.c, p, c));
      }
    }
  }

  // All of it goes ahead of the first store, since a load cannot pass one.
  DEV void multiply_and_add(Sum (&sums)[WIDTH / 2]) const {
#pragma unroll
    for (int j = 0; j < WIDTH / 8; ++j) {
      const Bits<8> multipliers = load_if<8>(true, constants(kMultipliers) + 8 * j),
                    biases = load_if<8>(true, constants(kBiases) + 8 * j);
#pragma unroll
      for (int e = 0; e < 4; ++e)
        sums[4 * j + e] =
            __fmaf_rn(sums[4 * j + e], widen<kFloat32>(multipliers, e % 2), widen<kFloat32>(biases, e % 2));
    }
    add_residual(sums, true);
  }

  // Sums are exact modulo 2^32, so a bias that may have wrapped one can be taken off and added again.
  template <int COUNT>
  DEV void make_totals(u32 (&sums)[COUNT]) const {
    u32 large = 0;
#pragma unroll
    for (int column = 0; column < WIDTH; column += 32) {
      const int lane = threadIdx.x % 32;
      large |= load_if<4>(column + lane < WIDTH, constants(kBiases) - lane % 4 * 2 + column + lane).word[0];
    }
    if (__any_sync(~0u, large)) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        const u32 bias = load_if<4>(true, constants(kBiases) + i / 4 * 8 + i % 2).word[0];
        sums[i] = total_of(sums[i] - bias, bias);
      }
    } else {
#pragma unroll
      for (u32& sum : sums) sum = total_of(sum);
    }
  }

  // The run from the thread's i-th column in both rows, ready for `round`.
  DEV void take_runs(Sum (&runs)[2][RUN], const Sum (&sums)[WIDTH / 2], int i, const float (&multipliers)[RUN]) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float addends[RUN] = {};
      if constexpr (FLOAT_BIAS) load_constants(addends, kBiases, i);
      if constexpr (QUANTIZED && RESIDUAL_RUN > 0)
        for_residual(i, h, true, [&](int e, float value) { addends[e] += value; });
#pragma unroll
      for (int e = 0; e < RUN; ++e) {
        runs[h][e] = sums[slot(i + e, h)];
        if constexpr (QUANTIZED)
          runs[h][e] = dequantize(t, INT_BIAS ? runs[h][e] : total_of(runs[h][e]), multipliers[e], addends[e]);
      }
    }
  }

  template <int N>
  DEV Bits<N * Y_SIZE> round(const Sum (&run)[N]) const {
    if constexpr (QUANTIZED) {
      return finish_quantized(t, run);
    } else {
      return finish(t, run);
    }
  }

  // The register of the thread's i-th column in row h.
  static DEV constexpr int slot(int i, int h) {
    const int j = ACROSS ? i % 2 * (PANEL / 4) + i / 2 : i;
    return j / 2 * 4 + 2 * h + j % 2;
  }

  // Element e of this thread's run among the four that start at `offset`. Columns within a span differ only in the
  // channel and the inner phase, so most of the decoding is shared or constant.
  DEV Column column(int offset, int e) const {
    constexpr int SPAN = gcd(COUT * INNER, WIDTH);
    const u32 mine = threadIdx.x % 4 * RUN + e;
    if constexpr (SPAN % (4 * RUN) != 0 || SPAN % INNER != 0) return decode_column(first + offset + mine);
    Column c = decode_column(first + offset / SPAN * SPAN);
    const u32 whole = offset % SPAN / INNER, rest = offset % SPAN % INNER + mine;
    c.channel += whole + rest / INNER;
    c.x += rest % INNER;
    return c;
  }

  DEV bool inside(const Point& p, const Column& c) const {
    return c.real & within(p.n, t.batch) & within(p.z + c.z, t.out[0]) & within(p.y + c.y, t.out[1]) &
           within(p.x + c.x, t.out[2]);
  }

  DEV char* address(const void* base, const Strides& s, i64 channel_stride, const Point& p, const Column& c) const {
    if constexpr (Y_BLOCK > 0) {
      return advance<Y_SIZE>(
          advance<Y_SIZE>(base, offset_of(p, s)),
          c.z * s.z + c.y * s.y + c.x * s.x + channel_offset<Y_BLOCK>(group * COUT + c.channel, s, channel_stride));
    }
    const char* row = advance<Y_SIZE>(base, offset_of(p, s) + i64(group) * COUT * channel_stride);
    return advance<Y_SIZE>(row, c.z * s.z + c.y * s.y + c.x * s.x + c.channel * channel_stride);
  }

  const Tensors& t;
  int group;
  u32 first;
  Point pixel[2];
};

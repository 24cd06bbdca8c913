// Keeps an infinity or a NaN out of the taps that do not read it. It runs after a tuned weight gradient.
//
// Those kernels pair a pixel that has no partner for a tap with a zero, which makes a NaN of either. Such a stray
// spoils a whole row or column of the tap's weights, so the diagonal of a tile shows it, and ordinary data pays for no
// more than reading those. A channel that is also wild, that is not finite, at a pixel with a partner has no finite
// sum by the definition either, and stays as it is. Only what a stray alone has spoilt is summed again.
// Constants: SUM_TYPE.
#include "cuda/gradient/gradient_mend_tile.cuh"

constexpr int PART = kMendedPart;

// Whether the tensor's channel is wild at any of a few pixels spread over `range`.
template <int RUN>
DEV bool looks_wild(const Seen<RUN>& tensor, const Range& range, int channel) {
  constexpr u32 SAMPLES = 16;
  const Walk walk(range);
  Bits<SIZE> values[SAMPLES];
#pragma unroll
  for (u32 k = 0; k < SAMPLES; ++k) {
    const Point p = walk.at(__umulhi((k + 1) * 0x9e3779b9, walk.pixels));
    values[k] = load_if<SIZE>(walk.pixels > 0, tensor.address(p, least(channel, tensor.channels - 1)));
  }
  bool wild = false;
#pragma unroll
  for (const auto& value : values) wild |= !isfinite(widen<TYPE>(value, 0));
  return wild;
}

// Whether the half warp's tile needs a closer look. After an overflow most have a tensor that is wild throughout.
DEV bool is_suspect(const MendArguments& a, u32 index) {
  const Tile tile(a, index);
  const int step = threadIdx.x % kMendedSide;
  const auto in_half = [](bool vote) { return __ballot_sync(~0u, vote) >> (threadIdx.x & 16) & 0xffff; };
  const bool has_nan = in_half(index < a.tiles && tile.is_nan_on_diagonal(step)) != 0;
  if (!__any_sync(~0u, has_nan)) return false;
  bool x_wild = false, y_wild = false;
  if (has_nan) {
    const auto x = tile.x();
    const auto y = tile.y();
    const Range paired = x.range.within(y.range);
    x_wild = looks_wild(x, paired, step), y_wild = looks_wild(y, paired, step);
  }
  return has_nan & (in_half(x_wild) != 0xffff) & (in_half(y_wild) != 0xffff);
}

// Returns a bit for each channel that is wild in `range`, but may stop once it has those that any thread `needs`.
// Two threads share a pixel.
template <int RUN>
DEV u32 find_wild(const Seen<RUN>& tensor, const Range& range, u32 needs, u32& found) {
  constexpr int RUNS = PART / RUN, TOGETHER = RUNS == 1 ? 12 : 6, PIXELS = kGradientThreads / 2;
  const int channel = threadIdx.x % 2 * PART;
  const Walk walk(range);
  if (walk.pixels == 0) return 0;
  __syncthreads();
  if (threadIdx.x == 0) found = 0;
#pragma unroll 1
  for (u32 first = 0; __syncthreads_or(needs != 0) && first < walk.pixels; first += TOGETHER * PIXELS) {
    Bits<RUN * SIZE> runs[TOGETHER][RUNS];
#pragma unroll
    for (int k = 0; k < TOGETHER; ++k) tensor.load(runs[k], walk, first + k * PIXELS + threadIdx.x / 2, channel);
    u32 wild = 0;
#pragma unroll
    for (int c = 0; c < PART; ++c) {
      float zero = 0;
#pragma unroll
      for (int k = 0; k < TOGETHER; ++k) zero = __fmaf_rn(widen<TYPE>(runs[k][c / RUN], c % RUN), 0, zero);
      wild |= u32(isnan(zero)) << c;
    }
    if (wild != 0) atomicOr(&found, wild << channel);
    __syncthreads();
    needs &= ~found;
  }
  return found;
}

// Whether the thread's channel is wild at a pixel with no partner. If so, `wanted` ends if it is at one with a partner.
template <int RUN>
DEV bool has_stray(const Seen<RUN>& tensor, const Range& paired, int channel, bool& wanted, u32& found) {
  constexpr int SIDES = 6;
  bool stray = false;
#pragma unroll 1
  for (int side = 0; side <= SIDES; ++side) {
    const Range range = side < SIDES ? tensor.range.beside(paired, side / 2, side % 2) : paired;
    const bool needed = wanted && stray == (side == SIDES);
    const bool wild = find_wild(tensor, range, u32(needed) << channel, found) >> channel & 1;
    if (side < SIDES) stray |= wild || range.is_too_large();
    if (side == SIDES) wanted &= !wild;
  }
  return stray;
}

// Sums again each quarter of the tile that has a `wanted` weight, and returns the thread's own. Adjacent lanes take
// those quarters of the same pixel, so that they read the same sectors.
DEV float sum_again(const Seen<X_RUN>& x, const Seen<Y_RUN>& y, const Walk& walk, int in, int out, bool wanted,
                    MendScratch& s) {
  constexpr int TOGETHER = X_RUN == PART && Y_RUN == PART ? 3 : 2, RUNNING_TERMS = 128;
  const int own_part = out / PART * 2 + in / PART, lane = threadIdx.x % 32;
  u32 parts = 0;
#pragma unroll
  for (int part = 0; part < 4; ++part) parts |= __syncthreads_or(wanted && part == own_part) ? 1 << part : 0;
  if (__popc(parts) == 3) parts = 15;
  const u32 ways = __popc(parts), step = kGradientThreads / ways, mine = threadIdx.x / ways;
  const int part = __fns(parts, 0, lane % ways + 1);
  double total = 0;
#pragma unroll 1
  for (u32 first = 0; first < walk.pixels;) {
    float sums[PART * PART] = {};
#pragma unroll 1
    for (int n = 0; n < RUNNING_TERMS && first < walk.pixels; n += TOGETHER, first += TOGETHER * step) {
      Bits<X_RUN * SIZE> xs[TOGETHER][PART / X_RUN];
      Bits<Y_RUN * SIZE> ys[TOGETHER][PART / Y_RUN];
#pragma unroll
      for (int k = 0; k < TOGETHER; ++k) {
        const u32 pixel = first + k * step + mine;
        x.load(xs[k], walk, pixel, part % 2 * PART), y.load(ys[k], walk, pixel, part / 2 * PART);
      }
#pragma unroll
      for (int j = 0; j < TOGETHER * PART * PART; ++j) {
        const int k = j / (PART * PART), o = j / PART % PART, i = j % PART;
        sums[o * PART + i] += widen<TYPE>(xs[k][i / X_RUN], i % X_RUN) * widen<TYPE>(ys[k][o / Y_RUN], o % Y_RUN);
      }
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < PART * PART; ++j) {
#pragma unroll
      for (int apart = 16; apart >= 4; apart /= 2) sums[j] += __shfl_xor_sync(~0u, sums[j], apart);
      if (lane < 4) s.shares[threadIdx.x / 32][lane][j] = sums[j];
    }
    __syncthreads();
#pragma unroll 1
    for (int way = __popc(parts & ((1 << own_part) - 1)); way < 4; way += ways) {
      for (const auto& shares : s.shares) total += shares[way][out % PART * PART + in % PART];
    }
  }
  return total;
}

// A thread stands for a weight of the tile.
DEV void mend_tile(const Tile& tile, MendScratch& s) {
  const int in = threadIdx.x % kMendedSide, out = threadIdx.x / kMendedSide;
  bool wanted = tile.has(in, out) && tile.is_nan(in, out);
  const auto x = tile.x();
  const auto y = tile.y();
  const Range paired = x.range.within(y.range);
  bool stray = has_stray(x, paired, in, wanted, s.found);
  stray |= has_stray(y, paired, out, wanted, s.found);
  wanted &= stray;
  if (!__syncthreads_or(wanted)) return;
  const float sum = sum_again(x, y, Walk(paired), in, out, wanted, s);
  if (wanted) tile.store(in, out, sum);
}

KERNEL __launch_bounds__(kGradientThreads, 2) ENTRY(run)(const __grid_constant__ MendArguments a) {
  constexpr int TOGETHER = kGradientThreads / kMendedSide;
  extern __shared__ MendScratch scratch[];
  MendScratch& s = scratch[0];
  follow_previous_kernel();
  for (u32 first = blockIdx.x; first < a.tiles; first += TOGETHER * gridDim.x) {
    const bool suspect = is_suspect(a, first + threadIdx.x / kMendedSide * gridDim.x);
    if (!__syncthreads_or(suspect)) continue;
    if (threadIdx.x % kMendedSide == 0) s.suspects[threadIdx.x / kMendedSide] = suspect;
    __syncthreads();
#pragma unroll 1
    for (u32 i = 0; i < TOGETHER; ++i) {
      if (s.suspects[i]) mend_tile(Tile(a, first + i * gridDim.x), s);
    }
  }
}

// Keeps an infinity or a NaN out of the taps that do not read it. It runs after a tuned weight gradient.
//
// Those kernels pair a pixel that has no partner for a tap with a zero, which makes a NaN of either. That spoils a
// whole row or column of the tap's weights, so the diagonal of a tile shows it, and ordinary data pays for no more
// than reading those. A tile with a NaN is searched for such a pixel, along the borders alone. Only the NaNs of a
// channel that has one are summed again, over the pairs of the definition, until each is a NaN of its own or complete.
// Constants: SUM_TYPE.
#include "cuda/device/real.cuh"
#include "cuda/gradient/gradient_sum.cuh"

constexpr int SEGMENT = 32;

// Positions of y, which may lie outside it.
struct Range {
  i64 first[3], end[3];

  DEV i64 extent(int axis) const { return end[axis] > first[axis] ? end[axis] - first[axis] : 0; }
};

// A tensor as one tap sees it from the positions of y, at the tile's first channel.
struct Seen {
  const void* data;
  i64 start, channel_stride, batch_stride, stride[3];
  Range range;
  int channels;

  // Of the index-th line of `part`, at its first position.
  DEV i64 line_offset(const Range& part, i64 index) const {
    const i64 plane = index / part.extent(1);
    return start + plane / part.extent(0) * batch_stride + (part.first[0] + plane % part.extent(0)) * stride[0] +
           (part.first[1] + index % part.extent(1)) * stride[1] + part.first[2] * stride[2];
  }
};

struct Tile {
  int group, in, out, in_count, out_count, tap[3];

  DEV Tile(const MendArguments& a, u32 index) {
    in = peel(index, a.in_tiles) * kMendedSide, out = peel(index, a.out_tiles) * kMendedSide;
    const Point p = unflatten(index, a.kernel);
    group = p.n, tap[0] = p.z, tap[1] = p.y, tap[2] = p.x;
    in_count = least(kMendedSide, a.layer.in_channels - in), out_count = least(kMendedSide, a.layer.out_channels - out);
  }

  DEV i64 offset(const Destination& to, int i, int o) const {
    return group * to.group + (in + i) * to.in + (out + o) * to.out + tap_offset(to, tap[0], tap[1], tap[2]);
  }
  DEV bool is_nan(const Destination& to, int i, int o) const {
    return isnan(load_any(SUM_TYPE, to.data, offset(to, i, o)));
  }

  DEV Seen x(const GeneralGradientArguments& a) const {
    const Strides& s = a.x_strides;
    Seen seen = {a.x, (group * a.in_channels + in) * s.c, s.c, s.n, {s.z, s.y, s.x}, {}, in_count};
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const i64 shift = tap[axis] * a.dilation[axis] - a.pad[axis], step = a.stride[axis];
      const auto reaching = [&](i64 pixel) { return (pixel - shift + (pixel > shift ? step - 1 : 0)) / step; };
      seen.start += shift * seen.stride[axis], seen.stride[axis] *= step;
      seen.range.first[axis] = reaching(0), seen.range.end[axis] = reaching(a.in[axis]);
    }
    return seen;
  }

  DEV Seen y(const GeneralGradientArguments& a) const {
    const Strides& s = a.y_strides;
    return {
        a.y,      (group * a.out_channels + out) * s.c, s.c, s.n, {s.z, s.y, s.x}, {{}, {a.out[0], a.out[1], a.out[2]}},
        out_count};
  }
};

// Sets strays[c] if the tile's channel c has an infinity or a NaN outside `paired`.
DEV void find_strays(const Seen& tensor, const Range& paired, i64 batch, u32* strays) {
  constexpr int TOGETHER = 8;
  const int workers = kGradientThreads / tensor.channels, worker = threadIdx.x / tensor.channels,
            channel = threadIdx.x % tensor.channels;
  bool found = false;
#pragma unroll 1
  for (int side = 0; side < 6 && worker < workers; ++side) {
    Range strip = tensor.range;
    const int axis = side / 2;
    if (side % 2 == 0) strip.end[axis] = min(strip.end[axis], paired.first[axis]);
    if (side % 2 == 1) strip.first[axis] = max(strip.first[axis], paired.end[axis]);
    const i64 width = strip.extent(2), pixels = batch * strip.extent(0) * strip.extent(1) * width;
#pragma unroll 1
    for (i64 first = worker; first < pixels && !found; first += TOGETHER * workers) {
      Bits<SIZE> values[TOGETHER];
#pragma unroll
      for (int k = 0; k < TOGETHER; ++k) {
        const i64 i = first + k * workers;
        values[k] = load_if<SIZE>(
            i < pixels, advance(tensor.data, tensor.line_offset(strip, i / width) + i % width * tensor.stride[2] +
                                                 channel * tensor.channel_stride));
      }
#pragma unroll
      for (const auto& value : values) found |= !isfinite(widen<TYPE>(value, 0));
    }
  }
  if (found) atomicOr(strays + channel, 1);
}

// The sum of one segment of a line, for channels i and o of the tile.
DEV float sum_segment(const Seen& x, const Seen& y, const Range& paired, u32 segment, int i, int o) {
  const u32 width = paired.extent(2), in_line = (width + SEGMENT - 1) / SEGMENT, first = segment % in_line * SEGMENT;
  const i64 x_at = x.line_offset(paired, segment / in_line) + i * x.channel_stride + first * x.stride[2],
            y_at = y.line_offset(paired, segment / in_line) + o * y.channel_stride + first * y.stride[2];
  float sum = 0;
#pragma unroll
  for (int k = 0; k < SEGMENT; ++k) {
    sum += widen<TYPE>(load_if<SIZE>(first + k < width, advance(x.data, x_at + k * x.stride[2])), 0) *
           widen<TYPE>(load_if<SIZE>(first + k < width, advance(y.data, y_at + k * y.stride[2])), 0);
  }
  return sum;
}

// The weights that need it are listed in order, and all threads share them out, taking turns at the segments of each.
DEV void mend_tile(const MendArguments& a, const Tile& tile) {
  extern __shared__ MendScratch scratch[];
  MendScratch& s = scratch[0];
  const int own_in = threadIdx.x % kMendedSide, own_out = threadIdx.x / kMendedSide;
  bool wanted = own_in < tile.in_count && own_out < tile.out_count && tile.is_nan(a.layer.to, own_in, own_out);
  if (threadIdx.x < 2 * kMendedSide) s.strays[threadIdx.x] = 0;
  if (!__syncthreads_or(wanted)) return;
  const Seen x = tile.x(a.layer), y = tile.y(a.layer);
  Range paired;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    paired.first[axis] = max(x.range.first[axis], y.range.first[axis]);
    paired.end[axis] = min(x.range.end[axis], y.range.end[axis]);
  }
#pragma unroll 1
  for (int which = 0; which < 2; ++which)
    find_strays(which == 0 ? x : y, paired, a.layer.batch, s.strays + which * kMendedSide);
  __syncthreads();
  wanted = wanted && (s.strays[own_in] || s.strays[kMendedSide + own_out]);
  const u32 in_warp = __ballot_sync(~0u, wanted);
  if (threadIdx.x % 32 == 0) s.wanted_in_warp[threadIdx.x / 32] = __popc(in_warp);
  s.is_nan[threadIdx.x] = 0;
  const int count = __syncthreads_count(wanted);
  if (count == 0) return;
  int place = __popc(in_warp & ((1u << threadIdx.x % 32) - 1));
  for (int warp = 0; warp < threadIdx.x / 32; ++warp) place += s.wanted_in_warp[warp];
  if (wanted) s.listed[place] = threadIdx.x;
  __syncthreads();

  const int weight = threadIdx.x % count, worker = threadIdx.x / count, workers = kGradientThreads / count;
  const int i = s.listed[weight] % kMendedSide, o = s.listed[weight] / kMendedSide;
  const u32 segments =
      a.layer.batch * paired.extent(0) * paired.extent(1) * ((paired.extent(2) + SEGMENT - 1) / SEGMENT);
  double sum = 0;
  bool open = worker < workers;
  for (u32 round = 0; round < segments && __syncthreads_or(open); round += workers) {
    if (open && round + worker < segments) sum += sum_segment(x, y, paired, round + worker, i, o);
    if (isnan(sum)) atomicOr(s.is_nan + weight, 1);
    __syncthreads();
    open = open && !s.is_nan[weight];
  }
  s.shares[threadIdx.x] = sum;
  __syncthreads();
  if (worker > 0) return;
  for (int other = 1; other < workers; ++other) sum += s.shares[other * count + weight];
  store_real<SUM_TYPE>(a.layer.to.data, tile.offset(a.layer.to, i, o), sum);
}

KERNEL __launch_bounds__(kGradientThreads, 2) ENTRY(run)(const __grid_constant__ MendArguments a) {
  constexpr int TOGETHER = kGradientThreads / kMendedSide;
  follow_previous_kernel();
  for (u32 first = blockIdx.x; first < a.tiles; first += TOGETHER * gridDim.x) {
    const u32 mine = first + threadIdx.x / kMendedSide * gridDim.x, step = threadIdx.x % kMendedSide;
    const Tile tile(a, mine);
    if (!__syncthreads_or(mine < a.tiles &&
                          tile.is_nan(a.layer.to, least(step, tile.in_count - 1), least(step, tile.out_count - 1))))
      continue;
#pragma unroll 1
    for (u32 i = 0; i < TOGETHER && first + i * gridDim.x < a.tiles; ++i) mend_tile(a, Tile(a, first + i * gridDim.x));
  }
}

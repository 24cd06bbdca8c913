// A tile of one tap's weights, and the pixels that gradient_mend.cu reads for it.
// Constants: X_RUN and Y_RUN adjacent channels to a load.
#pragma once

#include "cuda/device/real.cuh"
#include "cuda/gradient/gradient_sum.cuh"

// Positions of y in every image, which may lie outside it.
struct Range {
  int batch, first[3], end[3];

  DEV u32 extent(int axis) const { return end[axis] > first[axis] ? u32(end[axis]) - u32(first[axis]) : 0; }
  // Which a range within y never is.
  DEV bool is_too_large() const { return float(batch) * extent(0) * extent(1) * extent(2) > 2.1e9f; }

  DEV Range within(const Range& other) const {
    Range r = *this;
#pragma unroll
    for (int i = 0; i < 3; ++i) r.first[i] = max(first[i], other.first[i]), r.end[i] = min(end[i], other.end[i]);
    return r;
  }

  // The part that lies before or after `other` on one axis.
  DEV Range beside(const Range& other, int axis, bool after) const {
    Range r = *this;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (i == axis && after) r.first[i] = max(first[i], other.end[i]);
      if (i == axis && !after) r.end[i] = min(end[i], other.first[i]);
    }
    return r;
  }
};

// Numbers the pixels of a range. One that is too large has none.
struct Walk {
  u32 pixels;
  int first[3];
  Divisor extents[3];

  DEV explicit Walk(const Range& range)
      : pixels(range.is_too_large() ? 0 : range.batch * range.extent(0) * range.extent(1) * range.extent(2)) {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const u32 extent = pixels > 0 ? range.extent(axis) : 1, shift = 32 - __clz(extent - 1);
      first[axis] = range.first[axis];
      extents[axis] = {extent, extent > 1 ? u32((u64((1u << shift) - extent) << 32) / extent) + 1 : 1, shift};
    }
  }

  DEV Point at(u32 index) const {
    const Point p = unflatten(index, extents);
    return {p.n, p.z + first[0], p.y + first[1], p.x + first[2]};
  }
};

// A tensor as one tap sees it from the positions of y, from the tile's first channel on.
template <int RUN>
struct Seen {
  const char* data;
  Strides strides;
  Range range;
  int channels;

  DEV const char* address(const Point& p, int channel) const {
    return advance(data, offset_of(p, strides) + channel * (RUN > 1 ? 1 : strides.c));
  }

  // Zeros past the last pixel or channel.
  template <int RUNS>
  DEV void load(Bits<RUN * SIZE> (&runs)[RUNS], const Walk& walk, u32 pixel, int first) const {
    const Point p = walk.at(pixel);
#pragma unroll
    for (int i = 0; i < RUNS; ++i)
      runs[i] = load_if<RUN * SIZE>(pixel < walk.pixels && first + i * RUN < channels, address(p, first + i * RUN));
  }
};

// Part of one group, or else `a.merged` whole ones. Its channels count on from one group to the next.
class Tile {
 public:
  DEV Tile(const MendArguments& a, u32 index) : a(a), layer(a.layer) {
    in = peel(index, a.in_tiles) * kMendedSide, out = peel(index, a.out_tiles) * kMendedSide;
    const Point p = unflatten(index, a.kernel);
    group = p.n * a.merged, tap[0] = p.z, tap[1] = p.y, tap[2] = p.x;
    groups = least(a.merged, layer.groups - group);
    ins = least(kMendedSide, layer.in_channels - in), outs = least(kMendedSide, layer.out_channels - out);
  }

  DEV bool has(int i, int o) const { return i / ins == o / outs && i / ins < groups; }
  DEV bool is_nan(int i, int o) const { return is_nan_at(offset(i / ins, i % ins, o % outs)); }
  DEV void store(int i, int o, float sum) const {
    store_real<SUM_TYPE>(layer.to.data, offset(i / ins, i % ins, o % outs), sum);
  }

  // Steps from 0 to kMendedSide meet every channel of both tensors.
  DEV bool is_nan_on_diagonal(u32 step) const {
    const int place = peel(step, a.side);
    return is_nan_at(offset(least(step, groups - 1), least(place, ins - 1), least(place, outs - 1)));
  }

  DEV Seen<X_RUN> x() const {
    Strides s = layer.x_strides;
    i64 start = (group * layer.in_channels + in) * s.c;
    Range range = {int(layer.batch)};
    const auto follow = [&](int axis, i64& stride) {
      const i64 shift = tap[axis] * layer.dilation[axis] - layer.pad[axis], step = layer.stride[axis];
      // A tuned kernel reads no position beyond an int.
      const auto reaching = [&](i64 pixel) {
        const i64 position = step == 1 ? pixel - shift : (pixel - shift + (pixel > shift ? step - 1 : 0)) / step;
        return int(max(min(position, 0x7fffffffLL), -0x7fffffffLL));
      };
      start += shift * stride, stride *= step;
      range.first[axis] = reaching(0), range.end[axis] = reaching(layer.in[axis]);
    };
    follow(0, s.z), follow(1, s.y), follow(2, s.x);
    return {advance(layer.x, start), s, range, groups * ins};
  }

  DEV Seen<Y_RUN> y() const {
    return {advance(layer.y, (group * layer.out_channels + out) * layer.y_strides.c),
            layer.y_strides,
            {int(layer.batch), {}, {int(layer.out[0]), int(layer.out[1]), int(layer.out[2])}},
            groups * outs};
  }

 private:
  DEV i64 offset(int member, int i, int o) const {
    const Destination& to = layer.to;
    return (group + member) * to.group + (in + i) * to.in + (out + o) * to.out + tap_offset(to, tap[0], tap[1], tap[2]);
  }
  DEV bool is_nan_at(i64 at) const { return isnan(load_any(SUM_TYPE, layer.to.data, at)); }

  const MendArguments& a;
  const GeneralGradientArguments& layer;
  int group, groups, in, ins, out, outs, tap[3];
};

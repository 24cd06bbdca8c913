// The kernel behind all others: any geometry, layout, type and size, one output at a time. Nothing but the types and
// the epilogue is compiled in. Constants: TRANSPOSED, RESIDUAL, CHANNELS_FASTEST among the threads.
// Where a stride far above the kernel leaves most outputs with no tap, `fill` writes all as if they had none, and `run`
// visits the rest.
#include "cuda/device/dense_pack.cuh"
#include "cuda/device/prologue.cuh"

// The taps that reach one output on one axis: `count` of them from `tap`, which reads `input`.
struct Reach {
  i64 tap, input, tap_step, input_step, count;
};

DEV Reach reach(const Geometry& g, int axis, i64 output, i64 extent) {
  const i64 stride = g.stride[axis], dilation = g.dilation[axis], last_tap = g.kernel[axis] - 1;
  const auto smaller = [](i64 a, i64 b) { return a < b ? a : b; };
  const auto taps_to_cover = [&](i64 distance) { return distance <= 0 ? 0 : (distance + dilation - 1) / dilation; };
  if constexpr (!TRANSPOSED) {
    const i64 start = output * stride - g.pad[axis], tap = taps_to_cover(-start);
    return {tap, start + tap * dilation, 1, dilation, smaller(last_tap + 1, taps_to_cover(extent - start)) - tap};
  }
  const i64 landing = output + g.pad[axis], last = smaller(last_tap, landing / dilation);
  int common = stride;
  for (int other = dilation; other != 0;) {
    const int rest = common % other;
    common = other, other = rest;
  }
  i64 tap = taps_to_cover(landing - (extent - 1) * stride);
  if (dilation == 1) tap += (landing - tap) % stride;
  while (tap <= last && (landing - tap * dilation) % stride != 0) ++tap;
  const i64 period = stride / common;
  return {tap, (landing - tap * dilation) / stride, period, -dilation / common,
          tap > last ? 0 : (last - tap) / period + 1};
}

// An output's bits, from its sum of products, which in a quantised layer is `exact`.
DEV Bits<Y_SIZE> output_of(const GeneralArguments& a, i64 channel, double sum, u32 exact, Real residual) {
  const Tensors& t = a.tensors;
  const Real* rows = reinterpret_cast<const Real*>(t.packed) + channel;
  const Real bias = rows[0], multiplier = MULTIPLIED ? rows[a.groups * a.out_channels] : 1;
  sum = sum * multiplier + bias;
  if constexpr (QUANTIZED) {
    return finish_quantized(t, {dequantize_with_bias(t, exact, bias, multiplier, residual)});
  } else if constexpr (TYPE == kFloat64) {
    const i64 bits = __double_as_longlong(activate<ACTIVATION>((sum + residual) * t.scale, t.alpha, t.beta));
    Bits<Y_SIZE> output;
    output.word[Y_SIZE / 8] = bits >> 32, output.word[0] = bits;
    return output;
  } else {
    return finish(t, {float(sum + residual)});
  }
}

DEV char* output_address(const Tensors& t, const Point& p, i64 channel) {
  return advance<Y_SIZE>(t.y, offset_of(p, t.y_strides) + channel_offset<Y_BLOCK>(channel, t.y_strides, t.y_strides.c));
}

DEV void compute(const GeneralArguments& a, const Point& p, i64 channel, const Reach& z, const Reach& y) {
  const Tensors& t = a.tensors;
  const Geometry& g = a.geometry;
  const i64 channels = a.groups * a.out_channels, taps = i64(g.kernel[0]) * g.kernel[1] * g.kernel[2];
  const Real* packed = reinterpret_cast<const Real*>(t.packed);
  const bool reached = z.count > 0 && y.count > 0;
  const Reach x = reached ? reach(g, 2, p.x, t.in[2]) : Reach{};
  const i64 first_input = !reached ? 0 : channel / a.out_channels * a.in_channels;
  // Runs of 64 products are summed in `Real`, and the runs in double, so that no length of sum breaks the bound.
  double sum = 0;
  Real run = 0;
  u32 terms = 0, exact = 0;
  for (i64 jz = 0; reached && jz < z.count; ++jz) {
    for (i64 jy = 0; jy < y.count; ++jy) {
      for (i64 jx = 0; jx < x.count; ++jx) {
        const Point from = {p.n, int(z.input + jz * z.input_step), int(y.input + jy * y.input_step),
                            int(x.input + jx * x.input_step)};
        const i64 tap =
            ((z.tap + jz * z.tap_step) * g.kernel[1] + y.tap + jy * y.tap_step) * g.kernel[2] + x.tap + jx * x.tap_step;
#pragma unroll 4
        for (i64 c = 0; c < a.in_channels; ++c) {
          const i64 at =
              offset_of(from, t.x_strides) + channel_offset<X_BLOCK>(first_input + c, t.x_strides, t.x_strides.c);
          const Real weight = packed[(c * taps + tap + LEADING_ROWS) * channels + channel];
          if constexpr (QUANTIZED) {
            exact += int(centred_input(t, load_if<1>(true, advance(t.x, at)), 0) * weight);
            continue;
          }
          run += transform(t, load_real(TYPE, t.x, at)) * weight;
          if (++terms % 64 == 0) sum += run, run = 0;
        }
      }
    }
  }
  const Real residual = RESIDUAL
                            ? load_real(Y_TYPE, t.residual,
                                        offset_of(p, t.residual_strides) +
                                            channel_offset<Y_BLOCK>(channel, t.residual_strides, t.residual_strides.c))
                            : 0;
  store_if(true, output_address(t, p, channel), output_of(a, channel, sum + run, exact, residual));
}

// The output that is visited `index`-th on an axis, or -1 if the padding has cut it off.
DEV int visited_output(const GeneralArguments& a, int axis, i64 index) {
  const int span = a.span[axis];
  if (span == 0) return index;
  const i64 output = i64(u32(index) / span) * a.geometry.stride[axis] + u32(index) % span - a.geometry.pad[axis];
  return output >= 0 && output < a.tensors.out[axis] ? output : -1;
}

// A warp takes a segment of the outputs of one line, with all its channels.
KERNEL __launch_bounds__(256) ENTRY(run)(const __grid_constant__ GeneralArguments a) {
  const Tensors& t = a.tensors;
  const i64 channels = a.groups * a.out_channels, inner = CHANNELS_FASTEST ? channels : a.visited[2];
  const i64 outputs = channels * a.visited[2], segments = (outputs + a.segment - 1) / a.segment;
  const i64 items = t.batch * a.visited[0] * a.visited[1] * segments, slow_step = 32 / inner, fast_step = 32 % inner;
  follow_previous_kernel();
  for (i64 item = i64(blockIdx.x) * 8 + threadIdx.x / 32; item < items; item += i64(gridDim.x) * 8) {
    const i64 line = item / segments, plane = line / a.visited[1],
              first = item % segments * a.segment + threadIdx.x % 32;
    Point p = {int(plane / a.visited[0]), visited_output(a, 0, plane % a.visited[0]),
               visited_output(a, 1, line % a.visited[1]), 0};
    if (p.z < 0 || p.y < 0) continue;
    const Reach z = reach(a.geometry, 0, p.z, t.in[0]), y = reach(a.geometry, 1, p.y, t.in[1]);
    i64 slow = first / inner, fast = first % inner;
    const int count = outputs - first < a.segment ? int(outputs - first) : a.segment;
    for (int i = 0; i < count; i += 32) {
      p.x = visited_output(a, 2, CHANNELS_FASTEST ? slow : fast);
      if (p.x >= 0) compute(a, p, CHANNELS_FASTEST ? fast : slow, z, y);
      slow += slow_step, fast += fast_step;
      if (fast >= inner) fast -= inner, ++slow;
    }
  }
}

// A thread keeps one channel of one line, so it works out one value and stores it many times.
KERNEL __launch_bounds__(256) ENTRY(fill)(const __grid_constant__ GeneralArguments a) {
  const Tensors& t = a.tensors;
  const i64 channels = a.groups * a.out_channels, inner = CHANNELS_FASTEST ? channels : a.fill_step;
  const i64 in_line = channels * a.fill_step, threads = i64(t.batch) * t.out[0] * t.out[1] * in_line;
  follow_previous_kernel();
  for (i64 thread = i64(blockIdx.x) * 256 + threadIdx.x; thread < threads; thread += i64(gridDim.x) * 256) {
    const i64 line = thread / in_line, plane = line / t.out[1], slow = thread % in_line / inner, fast = thread % inner;
    const i64 channel = CHANNELS_FASTEST ? fast : slow;
    const Point p = {int(plane / t.out[0]), int(plane % t.out[0]), int(line % t.out[1]),
                     int(CHANNELS_FASTEST ? slow : fast)};
    const auto output = output_of(a, channel, 0, 0, 0);
    char* to = output_address(t, p, channel);
    for (u32 x = p.x; x < t.out[2]; x += a.fill_step, to += a.fill_step * t.y_strides.x * Y_SIZE)
      store_if(true, to, output);
  }
}

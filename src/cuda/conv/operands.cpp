#include "cuda/conv/operands.hpp"

#include <bit>

#include "core/geometry.hpp"
#include "core/integer.hpp"
#include "cuda/conv/gate.hpp"
#include "plan/phases.hpp"

namespace tilefold::cuda {

Strides strides_of(const Operand& o) {
  return {o.batch_stride, o.channel_stride, o.stride[0], o.stride[1], o.stride[2], o.block_stride};
}

Divisor divisor(int64_t value) {
  const auto d = static_cast<uint64_t>(value);
  const auto shift = static_cast<u32>(std::bit_width(d - 1));
  return {static_cast<u32>(d), static_cast<u32>((((uint64_t{1} << shift) - d) << 32) / d + 1), shift};
}

Tensors tensors_of(const Problem& problem) {
  const Epilogue& epilogue = problem.epilogue;
  Tensors tensors{};
  tensors.x_strides = strides_of(problem.x);
  tensors.residual_strides = strides_of(problem.residual);
  tensors.y_strides = strides_of(problem.y);
  tensors.batch = static_cast<int>(problem.batch);
  for (int i = 0; i < kAxes; ++i) {
    tensors.in[i] = static_cast<int>(problem.axes[i].in);
    tensors.out[i] = static_cast<int>(problem.axes[i].out);
  }
  tensors.input_slope = problem.prologue.activation.alpha;
  tensors.scale = epilogue.output_scale;
  tensors.alpha = epilogue.activation.alpha;
  tensors.beta = epilogue.activation.beta;
  const Quantized& quant = problem.quant;
  tensors.x_padding = static_cast<u8>(quant.x_zero_point) * 0x01010101U;
  tensors.x_origin = static_cast<float>((1 << 23) + quant.x_zero_point + (problem.x.dtype == DType::int8 ? 128 : 0));
  tensors.low = static_cast<float>(quant.low - quant.y_zero_point);
  tensors.high = quant.high;
  tensors.y_zero_point = quant.y_zero_point;
  return tensors;
}

Geometry geometry_of(const Problem& problem) {
  Geometry geometry{};
  for (int i = 0; i < kAxes; ++i) {
    const Axis& axis = problem.axes[i];
    geometry.kernel[i] = static_cast<int>(axis.kernel);
    geometry.stride[i] = static_cast<int>(axis.stride);
    geometry.dilation[i] = static_cast<int>(axis.dilation);
    geometry.pad[i] = axis.pad;
  }
  return geometry;
}

WeightSource weight_source(const Problem& problem, const PackArgs& args) {
  const Weights& w = problem.w;
  const Quantized& quant = problem.quant;
  return {gate_of(problem, args),
          args.w,
          args.bias,
          static_cast<char*>(args.packed),
          w.group_stride,
          w.out_stride,
          w.in_stride,
          {w.stride[0], w.stride[1], w.stride[2]},
          w.bias_stride,
          static_cast<int>(w.dtype),
          static_cast<int>(w.bias_dtype),
          args.w_scale,
          problem.quantized() ? quant.w_scale_stride : w.scale_stride,
          args.w_zero_point,
          quant.w_zero_point_stride,
          quant.x_scale,
          quant.y_scale,
          quant.x_zero_point};
}

void bind(Tensors& tensors, const RunArgs& args) {
  tensors.x = args.x;
  tensors.packed = static_cast<const char*>(args.packed);
  tensors.residual = args.residual;
  tensors.y = args.y;
  static_assert(sizeof(tensors.tail) == sizeof(TailSlots));
  if (args.tail != nullptr) std::ranges::copy(*args.tail, tensors.tail);
}

const char* beyond_tuned_reach(const Problem& problem) {
  constexpr int64_t kMostReach = 16384;
  if (problem.precision == Precision::fp64) return "does not compute in float64";
  for (const Axis& axis : problem.axes) {
    if (std::max({axis.pad, (axis.kernel - 1) * axis.dilation, axis.stride}) > kMostReach)
      return "needs padding, stride and a dilated kernel of at most 16384";
  }
  return nullptr;
}

const char* beyond_tuned_kernels(const Problem& problem) {
  // Tensor cores truncate each time they add 16 products of 16 bits. This many still meet those types' bounds.
  constexpr int64_t kMostTerms = int64_t{1} << 17;
  if (const char* reason = beyond_tuned_reach(problem)) return reason;
  if (!can_lower(problem)) return kCannotLower;
  for (const Axis& axis : problem.axes) {
    if (static_cast<double>(std::max({axis.in, axis.out, problem.batch})) > kMostIndices)
      return "needs extents of at most 2e9";
  }
  return terms_per_sum(problem) > kMostTerms ? "sums at most 131072 products for an output" : nullptr;
}

bool has_channel_runs(const Operand& o, int64_t count) {
  if (count == 1) return true;
  const auto bytes = count * static_cast<int64_t>(element_bytes(o.dtype));
  return o.channel_stride == 1 && o.alignment % bytes == 0 &&
         (o.block | o.block_stride | o.batch_stride | o.stride[0] | o.stride[1] | o.stride[2]) % count == 0;
}

bool channels_are_inner(const Operand& o) {
  return std::all_of(o.stride.begin(), o.stride.end(),
                     [&](int64_t stride) { return stride == 0 || std::abs(stride) > std::abs(o.channel_stride); });
}

Problem with_pixels_merged(const Problem& problem) {
  Problem p = problem;
  const auto pointwise = [](const Axis& a) { return a.kernel == 1 && a.stride == 1 && a.pad == 0 && a.in == a.out; };
  if (!pointwise(p.axes[2]) || channels_are_inner(p.y)) return p;
  for (const int axis : {1, 0}) {
    const auto continues = [&](const Operand& o) { return o.stride[axis] == o.stride[2] * p.axes[2].in; };
    const int64_t pixels = p.axes[axis].in * p.axes[2].in;
    if (!pointwise(p.axes[axis]) || pixels > static_cast<int64_t>(kMostIndices) || !continues(p.x) || !continues(p.y) ||
        !continues(p.residual))
      break;
    p.axes[2].in = p.axes[2].out = pixels;
    p.axes[axis].in = p.axes[axis].out = 1;
    p.x.stride[axis] = p.y.stride[axis] = p.residual.stride[axis] = 0;
  }
  return p;
}

namespace {

// One signal of about so many positions: a multiple of 8, or one fewer.
Problem with_positions(Problem p, double positions, bool odd) {
  Axis& axis = p.axes[2];
  const int64_t length = round_up(std::max(static_cast<int64_t>(positions), 2 * axis.pad + 8), 8) - (odd ? 1 : 0);
  p.batch = 1;
  axis.out = p.transposed && axis.stride > 1 ? axis.out + (length - axis.in) * axis.stride : length;
  axis.in = p.transposed ? length : length * axis.stride - (odd ? 1 - axis.stride % 2 : 0);
  for (auto [operand, extent] : {std::pair{&p.x, axis.in}, {&p.y, axis.out}, {&p.residual, axis.out}}) {
    operand->batch_stride = 0;
    if (!channels_are_inner(*operand) && operand->channel_stride != 1)
      operand->channel_stride = extent * operand->stride[2];
  }
  return p;
}

}  // namespace

SizeClass size_class_of(const Problem& problem, const Target& target) {
  if (!is_1d(problem)) return {problem};
  const Axis& axis = problem.axes[2];
  constexpr double kTileRows = 128, kTileColumns = 128;
  const auto columns =
      static_cast<double>(problem.groups * problem.out_channels * (problem.transposed ? axis.stride : 1));
  const double rows_per_round = kTileRows * target.workers / std::ceil(columns / kTileColumns);
  const double rounds = static_cast<double>(problem.batch * (problem.transposed ? axis.in : axis.out)) / rows_per_round;
  if (rounds < 0.4) return {with_positions(problem, 0.12 * rows_per_round, /*odd=*/true), /*small=*/true};
  // A channels-first layer has faster forms for lengths that 8 divides. Those are kept for its large class, and all
  // other lengths stand as odd ones.
  const bool aligned = (axis.in | (problem.transposed && axis.stride > 1 ? 0 : axis.out)) % 8 == 0,
             lengthwise = !channels_are_inner(problem.x) || !channels_are_inner(problem.y);
  const Problem medium = with_positions(problem, 0.9 * rows_per_round, /*odd=*/true);
  if (lengthwise && !aligned) return {medium};
  const Problem large = with_positions(problem, 8 * rows_per_round, /*odd=*/false);
  return rounds < 2 ? SizeClass{medium, false, large} : SizeClass{large, false, medium};
}

}  // namespace tilefold::cuda

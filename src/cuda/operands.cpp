#include "cuda/operands.hpp"

#include <bit>

#include "core/integer.hpp"
#include "plan/phases.hpp"

namespace tilefold::cuda {
namespace {

Strides strides_of(const Operand& o) {
  return {o.batch_stride, o.channel_stride, o.stride[0], o.stride[1], o.stride[2]};
}

}  // namespace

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
  tensors.input_slope = epilogue.input_activation.alpha;
  tensors.scale = epilogue.output_scale;
  tensors.alpha = epilogue.activation.alpha;
  tensors.beta = epilogue.activation.beta;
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
  return {args.w,
          args.bias,
          static_cast<char*>(args.packed),
          w.group_stride,
          w.out_stride,
          w.in_stride,
          {w.stride[0], w.stride[1], w.stride[2]},
          w.bias_stride,
          static_cast<int>(w.bias_dtype)};
}

void bind(Tensors& tensors, const RunArgs& args) {
  tensors.x = args.x;
  tensors.packed = static_cast<const char*>(args.packed);
  tensors.residual = args.residual;
  tensors.y = args.y;
}

const char* beyond_tuned_kernels(const Problem& problem) {
  constexpr int64_t kMostExtent = 2'000'000'000, kMostReach = 16384;
  // A running fp32 sum of this many products still meets the fp32 bound.
  constexpr int64_t kMostTerms = int64_t{1} << 17;
  if (problem.precision == Precision::fp64) return "does not compute in float64";
  if (!can_lower(problem)) return kCannotLower;
  int64_t terms = problem.in_channels;
  for (const Axis& axis : problem.axes) {
    if (std::max({axis.in, axis.out, problem.batch}) > kMostExtent) return "needs extents of at most 2e9";
    if (std::max({axis.pad, (axis.kernel - 1) * axis.dilation, axis.stride}) > kMostReach) {
      return "needs padding, stride and a dilated kernel of at most 16384";
    }
    terms *= problem.transposed && axis.dilation == 1 ? ceil_div(axis.kernel, axis.stride) : axis.kernel;
  }
  return terms > kMostTerms ? "sums at most 131072 products for an output" : nullptr;
}

bool has_channel_runs(const Operand& o, int64_t count) {
  if (count == 1) return true;
  const auto bytes = count * static_cast<int64_t>(element_bytes(o.dtype));
  return o.channel_stride == 1 && o.alignment % bytes == 0 &&
         (o.batch_stride | o.stride[0] | o.stride[1] | o.stride[2]) % count == 0;
}

bool channels_are_inner(const Operand& o) {
  return std::all_of(o.stride.begin(), o.stride.end(),
                     [&](int64_t stride) { return stride == 0 || std::abs(stride) > std::abs(o.channel_stride); });
}

Problem size_class_of(const Problem& problem, const Target& target) {
  if (problem.axes[0] != Axis{} || problem.axes[1] != Axis{}) return problem;
  Problem standing = problem;
  Axis& axis = standing.axes[2];
  constexpr double kTileRows = 128, kTileColumns = 128;
  const auto columns =
      static_cast<double>(problem.groups * problem.out_channels * (problem.transposed ? axis.stride : 1));
  const double rows_per_round = kTileRows * target.workers / std::ceil(columns / kTileColumns);
  const int64_t positions = problem.transposed ? axis.in : axis.out;
  const double rounds = static_cast<double>(problem.batch * positions) / rows_per_round;
  const auto wanted = static_cast<int64_t>(rows_per_round * (rounds < 0.4 ? 0.12 : rounds < 2 ? 0.9 : 24));
  // Growing by a multiple of 8 keeps what divides the extents, on which the width of a store depends.
  const int64_t growth = round_up(std::max(wanted, 2 * axis.pad + 8) - positions, 8);
  standing.batch = 1;
  axis.in = std::max<int64_t>(1, axis.in + growth * (problem.transposed ? 1 : axis.stride));
  axis.out += growth * (problem.transposed ? axis.stride : 1);
  return standing;
}

}  // namespace tilefold::cuda

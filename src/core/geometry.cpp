#include "core/geometry.hpp"

#include <algorithm>
#include <numeric>

#include "core/integer.hpp"
#include "core/text.hpp"
#include "core/upsampling.hpp"
#include "core/views.hpp"

namespace tilefold {
namespace {

bool any_nonzero(const Dims& option) {
  return std::any_of(option.begin(), option.end(), [](int64_t value) { return value != 0; });
}

void check_option(const Dims& option, const char* name, int rank, int64_t least) {
  require(option.size() <= 1 || option.size() == rank, name, " is ", option,
          ", but needs one value, or one for each of ", rank, " spatial axes");
  for (const int64_t value : option) {
    require(value >= least && value <= kMaxExtent, name, " is ", option, ", but must be from ", least, " to ",
            kMaxExtent);
  }
}

Axis resolve_axis(Operator op, int64_t in, int64_t kernel, const ConvOptions& options, int i) {
  Axis axis{.in = in,
            .kernel = kernel,
            .stride = on_axis(options.stride, i, 1),
            .dilation = on_axis(options.dilation, i, 1),
            .pad = on_axis(options.padding, i, 0)};
  const int64_t padding = axis.pad + on_axis(options.padding_end, i, axis.pad);
  const int64_t window = (kernel - 1) * axis.dilation + 1;
  const bool same = options.auto_pad != AutoPad::none;
  if (op == Operator::conv) {
    axis.out = same ? ceil_div(in, axis.stride) : floor_div(in + padding - window, axis.stride) + 1;
    if (same) axis.pad = begin_share((axis.out - 1) * axis.stride + window - in, options.auto_pad);
    return axis;
  }
  const int64_t full = (in - 1) * axis.stride + window + on_axis(options.output_padding, i, 0);
  axis.out = on_axis(options.output_shape, i, same ? in * axis.stride : full - padding);
  if (same || !options.output_shape.empty()) axis.pad = begin_share(full - axis.out, options.auto_pad);
  return axis;
}

}  // namespace

int64_t on_axis(const Dims& option, int axis, int64_t fallback) {
  return option.empty() ? fallback : option[option.size() == 1 ? 0 : axis];
}

int64_t begin_share(int64_t total_padding, AutoPad mode) {
  const int64_t total = std::max<int64_t>(total_padding, 0);
  return mode == AutoPad::same_upper ? total / 2 : total - total / 2;
}

int64_t terms_per_sum(const Problem& problem) {
  int64_t terms = problem.in_channels;
  for (const Axis& axis : problem.axes)
    terms *= ceil_div(axis.kernel, problem.transposed ? axis.stride / std::gcd(axis.stride, axis.dilation) : 1);
  return terms;
}

void check_geometry(Operator op, const Dims& w_shape, const ConvOptions& options) {
  require(op == Operator::conv || op == Operator::conv_transpose, "op is ", op, ", which is not an Operator");
  require(options.auto_pad >= AutoPad::none && options.auto_pad <= AutoPad::same_lower, "auto_pad is ",
          static_cast<int>(options.auto_pad), ", which is not an AutoPad");
  const int rank = w_shape.size() - 2;
  require(rank >= 1 && rank <= kAxes, "w has shape ", w_shape, ", but needs 2 channel axes and 1 to 3 spatial axes");
  require(*std::min_element(w_shape.begin(), w_shape.end()) > 0, "w has shape ", w_shape,
          ", but its extents must be at least 1");
  require(options.groups >= 1 && w_shape[0] % options.groups == 0, "groups is ", options.groups,
          ", but must be positive and divide the first extent of w, which has shape ", w_shape);
  check_option(options.stride, "stride", rank, 1);
  check_option(options.dilation, "dilation", rank, 1);
  check_option(options.padding, "padding", rank, 0);
  check_option(options.padding_end, "padding at the end", rank, 0);
  check_option(options.output_padding, "output_padding", rank, 0);
  check_option(options.output_shape, "output_shape", rank, 1);
  check_option(options.upsample, "upsample", rank, 1);
  if (upsamples(options)) {
    require(op == Operator::conv, "upsample is ", options.upsample, ", but only conv takes it");
    require(std::ranges::count(options.stride, 1) == options.stride.size(), "stride is ", options.stride,
            ", but must be 1 when upsample is given");
    require(options.weight_layout == BlockedLayout::none, "upsample is ", options.upsample,
            ", but needs plain weights");
  }

  const Dims& padding = any_nonzero(options.padding) ? options.padding : options.padding_end;
  require(options.auto_pad == AutoPad::none || !any_nonzero(padding), "padding is ", padding,
          ", but must be 0 with a \"same\" padding mode");
  require(options.output_shape.empty() || !any_nonzero(padding), "padding is ", padding,
          ", but must be 0 when output_shape is given");
  if (op == Operator::conv) {
    require(!any_nonzero(options.output_padding), "output_padding is ", options.output_padding,
            ", but only conv_transpose takes it");
    require(options.output_shape.empty(), "output_shape is ", options.output_shape,
            ", but only conv_transpose takes it");
  }
  for (int i = 0; i < rank; ++i) {
    const int64_t stride = on_axis(options.stride, i, 1), dilation = on_axis(options.dilation, i, 1);
    require(on_axis(options.output_padding, i, 0) < std::max(stride, dilation), "output_padding is ",
            options.output_padding, ", but must be less than the stride (", stride, ") or the dilation (", dilation,
            ")");
    require((w_shape[2 + i] - 1) * dilation < kMaxExtent, "dilation is ", options.dilation, " and w has shape ",
            w_shape, ", but a dilated kernel may span at most ", kMaxExtent);
  }
}

int64_t output_channels(Operator op, const Dims& w_shape, const ConvOptions& options) {
  return op == Operator::conv ? w_shape[0] : w_shape[1] * options.groups;
}

std::array<Axis, kAxes> resolve_axes(Operator op, const Dims& x_shape, const Dims& w_shape,
                                     const ConvOptions& options) {
  require(x_shape.size() == w_shape.size(), "x has shape ", x_shape,
          ", but needs (N, C, spatial...) with as many axes as w, which has shape ", w_shape);
  const int64_t channels = op == Operator::conv ? w_shape[1] * options.groups : w_shape[0];
  require(x_shape[1] == channels, "x has shape ", x_shape, ", but ", op, " with w of shape ", w_shape, " and groups ",
          options.groups, " needs ", channels, " input channels");
  const int rank = w_shape.size() - 2;
  std::array<Axis, kAxes> axes;
  for (int i = 0; i < rank; ++i) {
    require(x_shape[2 + i] > 0, "x has shape ", x_shape, ", but its spatial extents must be at least 1");
    const int64_t in = x_shape[2 + i] * on_axis(options.upsample, i, 1);
    require(in <= kMaxExtent, "x has shape ", x_shape, " and upsample is ", options.upsample,
            ", but an upsampled extent may be at most ", kMaxExtent);
    const Axis axis = resolve_axis(op, in, w_shape[2 + i], options, i);
    require(axis.out >= 1 && axis.out <= kMaxExtent, "x has shape ", x_shape, ", which gives an output extent of ",
            axis.out, " on spatial axis ", i, " (kernel ", axis.kernel, ", stride ", axis.stride, ", dilation ",
            axis.dilation, ", padding ", axis.pad, "), but that must be from 1 to ", kMaxExtent);
    axes[kAxes - rank + i] = axis;
  }
  return axes;
}

}  // namespace tilefold

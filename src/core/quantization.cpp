#include "core/quantization.hpp"

#include <algorithm>
#include <cmath>

#include "core/geometry.hpp"
#include "core/text.hpp"
#include "core/views.hpp"

namespace tilefold {
namespace {

void check_scale(const std::optional<float>& scale, const char* name) {
  require(!scale || (std::isfinite(*scale) && *scale > 0), name, " is ", scale.value_or(0),
          ", but must be positive and finite");
}

void check_zero_point(int32_t value, const char* name, DType dtype) {
  require(value >= lowest_of(dtype) && value <= highest_of(dtype), name, " is ", value, ", but for ", dtype,
          " must be from ", lowest_of(dtype), " to ", highest_of(dtype));
}

void check_per_channel(const std::optional<ConstTensorView>& tensor, const char* name, DType dtype, Device device,
                       int64_t channels) {
  if (!tensor) return;
  check_desc(*tensor, name);
  require(tensor->device == device, name, " is on ", tensor->device, ", but must be on w's device, ", device);
  if (tensor->dtype != dtype) fail(ErrorCode::invalid_type, name, " is ", tensor->dtype, ", but must be ", dtype);
  require(tensor->shape.size() <= 1 && (tensor->elements() == 1 || tensor->elements() == channels), name, " has shape ",
          tensor->shape, ", but needs one value, or one per output channel, (", channels, ")");
}

void check_epilogue(const ConvOptions& options) {
  const Quantization& q = options.quantization;
  const ActivationKind kind = options.activation.kind;
  require(options.input_activation.kind == ActivationKind::none, "input_activation is ", options.input_activation.kind,
          ", but a quantised layer takes none; apply it before quantising x");
  if (q.x_scale && !q.y_scale) return;
  require(options.output_scale == 1, "output_scale is ", options.output_scale,
          ", but only a float output takes one; that needs x_scale and w_scale, and no y_scale");
  require(q.y_scale || kind == ActivationKind::none, "activation is ", kind,
          ", but an int32 output takes none; give x_scale and w_scale");
  require(kind <= ActivationKind::clamp, "activation is ", kind,
          ", but an 8-bit output takes relu, relu6 or clamp; leave y_scale out for a float output");
}

void check_output_type(DType dtype, const Quantization& q) {
  const bool half = dtype == DType::float16 || dtype == DType::bfloat16;
  if (q.y_scale ? is_8_bit(dtype) : q.x_scale ? half || dtype == DType::float32 : dtype == DType::int32) return;
  fail(ErrorCode::invalid_type, "the output is ", dtype, ", but must be ",
       q.y_scale   ? "int8 or uint8, since y_scale is given"
       : q.x_scale ? "float32, float16 or bfloat16, since x_scale is given and y_scale is not"
                   : "int32, since no scales are given");
}

// The least and the greatest sum. Both ranges of factors hold 0, so fewer terms never give more.
std::pair<int64_t, int64_t> range_of_sum(const Quantized& q, DType w, int32_t w_zero_point, int32_t bias) {
  const int64_t low = lowest_of(w) - w_zero_point, high = highest_of(w) - w_zero_point;
  return {bias + q.terms * std::min(q.x_low * high, q.x_high * low),
          bias + q.terms * std::max(q.x_low * low, q.x_high * high)};
}

}  // namespace

int64_t channel_step(const std::optional<ConstTensorView>& tensor) {
  return tensor && tensor->elements() > 1 ? tensor->strides[0] : 0;
}

DType default_output_type(DType x, const Quantization& quantization) {
  if (!is_8_bit(x) || quantization.y_scale) return x;
  return quantization.x_scale ? DType::float32 : DType::int32;
}

void check_quantization(const ConvTensors& tensors, int64_t channels, const ConvOptions& options) {
  const Quantization& q = options.quantization;
  const ConstTensorView& w = tensors.w;
  if (!is_8_bit(w.dtype) && (q != Quantization{} || tensors.w_zero_point)) {
    fail(ErrorCode::invalid_type, "w is ", w.dtype,
         ", but with x_scale, y_scale, rounding or zero points must be int8 or uint8");
  }
  check_per_channel(tensors.w_scale, "w_scale", DType::float32, w.device, channels);
  if (!is_8_bit(w.dtype)) return;
  check_scale(q.x_scale, "x_scale");
  check_scale(q.y_scale, "y_scale");
  check_per_channel(tensors.w_zero_point, "w_zero_point", w.dtype, w.device, channels);
  require(q.x_scale.has_value() == tensors.w_scale.has_value(), q.x_scale ? "w_scale" : "x_scale",
          " is missing, but x_scale and w_scale go together");
  require(q.x_scale || !q.y_scale, "y_scale is ", q.y_scale.value_or(0), ", but that needs x_scale and w_scale too");
  require(q.y_scale || q.y_zero_point == 0, "y_zero_point is ", q.y_zero_point, ", but that needs y_scale too");
  require(q.rounding == Rounding::half_even || q.rounding == Rounding::half_away, "rounding is ",
          static_cast<int>(q.rounding), ", which is not a Rounding");
  check_epilogue(options);
  const bool float_output = q.x_scale && !q.y_scale;
  const DType bias = tensors.bias ? tensors.bias->dtype : DType::int32;
  if (bias == DType::int32 || (float_output && bias == DType::float32)) return;
  fail(ErrorCode::invalid_type, "bias is ", bias, ", but must be int32, in units of x_scale * w_scale",
       float_output ? ", or float32" : "");
}

Quantized resolve_quantization(const Problem& problem, const ConvTensors& tensors, const ConvOptions& options) {
  const Activation& activation = problem.epilogue.activation;
  const Quantization& q = options.quantization;
  const DType y = tensors.y.dtype;
  check_output_type(y, q);
  check_zero_point(q.x_zero_point, "x_zero_point", tensors.x.dtype);
  require(!tensors.residual || !is_integer(y), "residual is given, but only a float output takes one, and this is ", y);
  Quantized resolved{.x_zero_point = q.x_zero_point,
                     .x_scale = q.x_scale.value_or(1),
                     .y_scale = q.y_scale.value_or(1),
                     .w_scale_stride = channel_step(tensors.w_scale),
                     .has_w_zero_point = tensors.w_zero_point.has_value(),
                     .w_zero_point_stride = channel_step(tensors.w_zero_point),
                     .terms = terms_per_sum(problem),
                     .x_low = lowest_of(tensors.x.dtype) - q.x_zero_point,
                     .x_high = highest_of(tensors.x.dtype) - q.x_zero_point};
  // The values of the bias and of w's zero points are checked when they are packed.
  if (!tensors.w_zero_point) check_sum(resolved, tensors.w.dtype, 0, 0);
  if (!is_8_bit(y)) return resolved;
  check_zero_point(q.y_zero_point, "y_zero_point", y);
  const auto level = [&](float value) {
    const float steps = std::clamp(value / resolved.y_scale, static_cast<float>(lowest_of(y) - q.y_zero_point),
                                   static_cast<float>(highest_of(y) - q.y_zero_point));
    return q.y_zero_point + round_to_integer(steps, q.rounding);
  };
  const bool clamps = activation.kind == ActivationKind::clamp;
  resolved.y_zero_point = q.y_zero_point;
  resolved.rounding = q.rounding;
  resolved.low = level(clamps ? activation.alpha : activation.kind == ActivationKind::relu ? 0 : -INFINITY);
  resolved.high = level(clamps ? activation.beta : INFINITY);
  return resolved;
}

bool sum_fits(const Quantized& quant, DType w, int32_t w_zero_point, int32_t bias) {
  const auto [least, greatest] = range_of_sum(quant, w, w_zero_point, bias);
  return least >= INT32_MIN && greatest <= INT32_MAX;
}

void check_sum(const Quantized& quant, DType w, int32_t w_zero_point, int32_t bias) {
  if (sum_fits(quant, w, w_zero_point, bias)) return;
  const auto [least, greatest] = range_of_sum(quant, w, w_zero_point, bias);
  fail(ErrorCode::invalid_argument, "w gives sums of ", quant.terms, " products, which with x_zero_point ",
       quant.x_zero_point, ", w_zero_point ", w_zero_point, " and bias ", bias, " could reach ",
       greatest > INT32_MAX ? greatest : least,
       ", but they must fit in int32; split the input channels, centre the zero points or use floating point");
}

void check_weight_scales(const ConstTensorView& w_scale, float x_scale, float y_scale) {
  const Quantized scales{.x_scale = x_scale, .y_scale = y_scale};
  for (int64_t c = 0; c < w_scale.elements(); ++c) {
    const float scale = static_cast<const float*>(w_scale.data)[c == 0 ? 0 : c * w_scale.strides[0]];
    const float multiplier = scales.multiplier(scale);
    require(std::isfinite(scale) && scale > 0, "w_scale has ", scale, " at index ", c,
            ", but must be positive and finite");
    require(std::isfinite(multiplier) && multiplier > 0, "w_scale has ", scale, " at index ", c,
            ", which makes x_scale * w_scale / y_scale ", multiplier,
            " in float32, but that must be positive and finite");
  }
}

}  // namespace tilefold

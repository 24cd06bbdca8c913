#include "core/problem.hpp"

#include <cmath>
#include <cstdlib>
#include <optional>

#include "core/blocked.hpp"
#include "core/geometry.hpp"
#include "core/process.hpp"
#include "core/quantization.hpp"
#include "core/text.hpp"
#include "core/upsampling.hpp"
#include "core/views.hpp"

namespace tilefold {
namespace {

Precision resolve_precision(Precision asked, DType dtype) {
  const Precision own = dtype == DType::float16    ? Precision::fp16
                        : dtype == DType::bfloat16 ? Precision::bf16
                        : dtype == DType::float64  ? Precision::fp64
                        : is_8_bit(dtype)          ? Precision::int8
                                                   : Precision::fp32;
  if (asked == Precision::automatic) return own;
  const bool is_half = own == Precision::fp16 || own == Precision::bf16;
  const bool relaxed = is_half ? asked == Precision::fp8
                               : own == Precision::fp32 && (asked == Precision::tf32 || asked == Precision::mixed);
  require(asked == own || relaxed, "precision is ", asked, ", but ", dtype, " tensors take ", own,
          own == Precision::fp32 ? ", tf32 or mixed"
          : is_half              ? " or fp8"
                                 : "");
  return asked;
}

// NVIDIA's libraries heed this variable, so whoever sets it expects no tf32 anywhere.
Precision precision_on(Device device, Precision precision) {
  if (precision != Precision::tf32 || device.kind != DeviceKind::cuda) return precision;
  static const bool forbidden = environment("NVIDIA_TF32_OVERRIDE") == "0";
  return forbidden ? Precision::fp32 : precision;
}

// The types of a quantised call have rules of their own.
void check_beside_weights(const TensorDesc& tensor, const char* name, const TensorDesc& w, const ConvOptions& options,
                          bool float32_too = false) {
  check_desc(tensor, name);
  require(tensor.device == w.device, name, " is on ", tensor.device, ", but must be on w's device, ", w.device);
  if (!is_8_bit(w.dtype)) check_working_type(tensor, name, w, options, float32_too);
}

void check_input(const TensorDesc& x, const TensorDesc& w, const ConvOptions& options) {
  if (x.dtype == w.dtype) resolve_precision(options.precision, w.dtype);
  check_beside_weights(x, "x", w, options);
  if (is_8_bit(w.dtype) && !is_8_bit(x.dtype))
    fail(ErrorCode::invalid_type, "x is ", x.dtype, ", but must be int8 or uint8, since w is ", w.dtype);
}

// Drops the parameters that the kind does not read, so that equal activations compare equal.
Activation resolve_activation(const Activation& given, const char* name) {
  require(given.kind >= ActivationKind::none && given.kind <= ActivationKind::hardswish, name, " is ", given.kind,
          ", which is not an ActivationKind");
  switch (given.kind) {
    case ActivationKind::relu6:
      return {ActivationKind::clamp, 0, 6};
    case ActivationKind::clamp:
      require(given.alpha <= given.beta, name, " clamps to [", given.alpha, ", ", given.beta,
              "], but the lower bound must not exceed the upper");
      return given;
    case ActivationKind::leaky_relu:
      require(std::isfinite(given.alpha), name, " has slope ", given.alpha, ", but that must be finite");
      return {given.kind, given.alpha};
    default:
      return {given.kind};
  }
}

Prologue resolve_prologue(const ConvOptions& options) {
  const ActivationKind before = options.input_activation.kind;
  require(before == ActivationKind::none || before == ActivationKind::relu || before == ActivationKind::leaky_relu,
          "input_activation is ", before, ", but must be relu or leaky_relu");
  return {resolve_activation(options.input_activation, "input_activation")};
}

Epilogue resolve_epilogue(const ConvOptions& options, bool has_residual) {
  require(std::isfinite(options.output_scale), "output_scale is ", options.output_scale, ", but must be finite");
  return {has_residual, options.output_scale, resolve_activation(options.activation, "activation")};
}

int64_t live_stride(const TensorDesc& tensor, int axis) { return tensor.shape[axis] > 1 ? tensor.strides[axis] : 0; }

Index3 spatial_strides(const TensorDesc& tensor) {
  Index3 strides{};
  for (int i = 2; i < tensor.shape.size(); ++i) strides[kAxes - tensor.shape.size() + i] = live_stride(tensor, i);
  return strides;
}

Operand strided_operand(const TensorDesc& tensor, const void* data) {
  return {tensor.dtype, alignment_of(data), live_stride(tensor, 0), tensor.shape[1] > 1 ? tensor.strides[1] : 1,
          spatial_strides(tensor)};
}

Weights make_weights(Operator op, const ConvTensors& tensors, const ConvOptions& options) {
  const int64_t groups = options.groups;
  ConstTensorView w = tensors.w;
  if (options.weight_layout != BlockedLayout::none) w = {nullptr, unblocked_weights(w, options)}, op = Operator::conv;
  const int64_t outer = live_stride(w, 0), inner = live_stride(w, 1);
  const bool scaled = tensors.w_scale && !is_8_bit(w.dtype);
  return {.dtype = w.dtype,
          .alignment = alignment_of(w.data),
          .group_stride = groups > 1 ? w.shape[0] / groups * outer : 0,
          .out_stride = op == Operator::conv ? outer : inner,
          .in_stride = op == Operator::conv ? inner : outer,
          .stride = spatial_strides(w),
          .has_bias = tensors.bias.has_value(),
          .bias_dtype = tensors.bias ? tensors.bias->dtype : w.dtype,
          .bias_stride = tensors.bias ? live_stride(*tensors.bias, 0) : 0,
          .has_scale = scaled,
          .scale_stride = scaled ? channel_step(tensors.w_scale) : 0};
}

// Gives the plain weights.
TensorDesc check_weights(Operator op, const TensorDesc& given, const ConvOptions& options) {
  const TensorDesc w = plain_weights(op, given, options);
  if (w.dtype == DType::int32) fail(ErrorCode::invalid_type, "w is int32, but must be floating-point, int8 or uint8");
  check_geometry(op, w.shape, options);
  if (is_8_bit(w.dtype) && upsamples(options))
    fail(ErrorCode::invalid_type, "w is ", w.dtype, ", but upsample needs floating-point tensors");
  resolve_precision(options.precision, working_type(w, options));
  resolve_prologue(options);
  resolve_epilogue(options, false);
  const BlockedLayout fitting = w.shape.size() == 2 + kAxes ? BlockedLayout::ndc1hwc0 : BlockedLayout::nc1hwc0;
  require(options.layout == BlockedLayout::none || options.layout == fitting, "layout is ", options.layout,
          ", but weights with ", w.shape.size() - 2, " spatial axes take ", fitting);
  require(options.buffers.input_bytes > 0 && options.buffers.accumulator_bytes > 0, "buffers is (",
          options.buffers.input_bytes, ", ", options.buffers.accumulator_bytes, "), but both sizes must be positive");
  return w;
}

// (N, C, spatial...). A blocked x does not show its channel count, which is that of the weights.
Dims input_shape(Operator op, const TensorDesc& x, const Dims& w_shape, const ConvOptions& options) {
  if (options.layout == BlockedLayout::none) return x.shape;
  Dims shape = blocks_of(x, "x", options.layout).shape;
  shape[1] = op == Operator::conv ? w_shape[1] * options.groups : w_shape[0];
  check_blocked(x, "x", shape, options.layout);
  return shape;
}

Dims output_shape(const Dims& x_shape, int64_t channels, const std::array<Axis, kAxes>& axes) {
  Dims shape{x_shape[0], channels};
  for (int i = kAxes + 2 - x_shape.size(); i < kAxes; ++i) shape.push_back(axes[i].out);
  return shape;
}

// Nothing where the tensor could be either: it has one channel or one pixel, or repeats along them.
std::optional<MemoryFormat> format_of(const TensorDesc& tensor) {
  const int64_t channel = std::abs(live_stride(tensor, 1));
  if (channel == 0) return std::nullopt;
  std::optional<MemoryFormat> format;
  for (const int64_t stride : spatial_strides(tensor)) {
    if (stride == 0) continue;
    if (std::abs(stride) < channel) return MemoryFormat::channels_first;
    format = MemoryFormat::channels_last;
  }
  return format;
}

}  // namespace

double Problem::flops() const {
  return 2.0 * static_cast<double>(batch * (transposed ? in_pixels() : out_pixels())) *
         static_cast<double>(groups * in_channels * out_channels * taps());
}

double Problem::least_bytes() const {
  const int64_t outputs = batch * out_pixels() * out_channels * (epilogue.has_residual ? 2 : 1);
  const int64_t inputs = batch * in_pixels() * in_channels + in_channels * out_channels * taps();
  return static_cast<double>(groups * (inputs * element_bytes(x.dtype) + outputs * element_bytes(y.dtype)));
}

DType working_type(const TensorDesc& w, const ConvOptions& options) {
  if (w.dtype != DType::float32) return w.dtype;
  return options.precision == Precision::fp16   ? DType::float16
         : options.precision == Precision::bf16 ? DType::bfloat16
                                                : DType::float32;
}

void check_working_type(const TensorDesc& tensor, const char* name, const TensorDesc& w, const ConvOptions& options,
                        bool float32_too) {
  const DType type = working_type(w, options);
  if (tensor.dtype == type || (float32_too && tensor.dtype == DType::float32)) return;
  fail(ErrorCode::invalid_type, name, " is ", tensor.dtype, ", but must have ",
       type == w.dtype ? "w's" : "the precision's", " type, ", type,
       float32_too && type != DType::float32 ? ", or be float32" : "");
}

Operand make_operand(const ConstTensorView& tensor, BlockedLayout layout, int64_t channels) {
  if (layout == BlockedLayout::none) return strided_operand(tensor, tensor.data);
  const TensorDesc blocks = blocks_of(tensor, "a tensor", layout);
  Operand operand = strided_operand(blocks, tensor.data);
  if (c0_of(tensor) == 1 || channels == 1) return operand;
  operand.channel_stride = tensor.strides[blocks.shape.size()];
  if (blocks.shape[1] > 1) operand.block = c0_of(tensor), operand.block_stride = blocks.strides[1];
  return operand;
}

TensorDesc unblocked_weights(const TensorDesc& w, const ConvOptions& options) {
  return {w.dtype, options.weight_shape, MemoryFormat::channels_last, w.device};
}

TensorDesc plain_weights(Operator op, const TensorDesc& w, const ConvOptions& options) {
  check_desc(w, "w");
  Dims shape = options.weight_shape;
  if (options.weight_layout == BlockedLayout::none) {
    require(shape.empty(), "weight_shape is ", shape, ", but only blocked weights take it");
    return w;
  }
  require(holds_weights(options.weight_layout), "weight_layout is ", options.weight_layout,
          ", but must be FRACTAL_Z or FRACTAL_Z_3D");
  check_shape(shape, "the plain form of w");
  check_blocked(w, "w", shape, options.weight_layout, options.groups);
  if (op == Operator::conv_transpose) {
    shape[0] = options.weight_shape[1] * options.groups;
    shape[1] = options.weight_shape[0] / options.groups;
  }
  return {w.dtype, shape, MemoryFormat::channels_first, w.device};
}

void check_layer(Operator op, const ConvTensors& tensors, const ConvOptions& options) {
  const std::optional<ConstTensorView>& bias = tensors.bias;
  const Dims expected{output_channels(op, check_weights(op, tensors.w, options).shape, options)};
  check_quantization(tensors, expected[0], options);
  if (!bias) return;
  check_beside_weights(*bias, "bias", tensors.w, options, true);
  require(bias->shape == expected, "bias has shape ", bias->shape, ", but needs one value per output channel, ",
          expected);
}

TensorDesc output_desc(Operator op, const TensorDesc& x, const TensorDesc& weights, const ConvOptions& options) {
  const TensorDesc w = check_weights(op, weights, options);
  check_input(x, w, options);
  const Dims x_shape = input_shape(op, x, w.shape, options);
  const Dims shape =
      output_shape(x_shape, output_channels(op, w.shape, options), resolve_axes(op, x_shape, w.shape, options));
  const DType dtype = default_output_type(x.dtype, options.quantization);
  if (options.layout != BlockedLayout::none)
    return {dtype, blocked_shape(shape, options.layout, c0_of(x)), MemoryFormat::channels_first, x.device};
  return {dtype, shape, format_of(x).value_or(format_of(w).value_or(MemoryFormat::channels_first)), x.device};
}

Problem make_defining_problem(Operator op, const ConvTensors& tensors, const ConvOptions& options) {
  const auto& [x, w, y, bias, residual, w_scale, w_zero_point] = tensors;
  check_layer(op, tensors, options);
  check_input(x, w, options);
  const BlockedLayout layout = options.layout;
  const Dims w_shape = plain_weights(op, w, options).shape, x_shape = input_shape(op, x, w_shape, options);
  const auto axes = resolve_axes(op, x_shape, w_shape, options);
  const Dims shape = output_shape(x_shape, output_channels(op, w_shape, options), axes);
  check_beside_weights(y, "the output", w, options);
  if (layout == BlockedLayout::none) {
    require(y.shape == shape, "the output has shape ", y.shape, ", but this layer gives ", shape);
  } else {
    check_blocked(y, "the output", shape, layout);
  }
  check_distinct(y, "the output");
  if (residual) {
    check_beside_weights(*residual, "residual", w, options);
    require(residual->shape == y.shape, "residual has shape ", residual->shape, ", but needs the output's, ", y.shape);
  }
  Problem problem{.device = w.device,
                  .transposed = op == Operator::conv_transpose,
                  .batch = x.shape[0],
                  .groups = options.groups,
                  .in_channels = x_shape[1] / options.groups,
                  .out_channels = shape[1] / options.groups,
                  .axes = axes,
                  .x = make_operand(x, layout, x_shape[1]),
                  .y = make_operand(y, layout, shape[1]),
                  .residual = residual ? make_operand(*residual, layout, shape[1]) : Operand{},
                  .w = make_weights(op, tensors, options),
                  .prologue = resolve_prologue(options),
                  .epilogue = resolve_epilogue(options, residual.has_value()),
                  .precision = precision_on(w.device, resolve_precision(options.precision, working_type(w, options)))};
  if (!problem.quantized()) return problem;
  problem.quant = resolve_quantization(problem, tensors, options);
  if (is_8_bit(y.dtype)) problem.epilogue = {};
  if (residual && residual->dtype != y.dtype)
    fail(ErrorCode::invalid_type, "residual is ", residual->dtype, ", but must have the output's type, ", y.dtype);
  return problem;
}

Problem make_problem(Operator op, const ConvTensors& tensors, const ConvOptions& options) {
  const Problem problem = make_defining_problem(op, tensors, options);
  return upsamples(options) ? without_upsampling(problem, upsampling_scales(options, tensors.w.shape.size() - 2))
                            : problem;
}

}  // namespace tilefold

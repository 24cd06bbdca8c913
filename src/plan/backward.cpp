#include "plan/backward.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/blocked.hpp"
#include "core/element.hpp"
#include "core/quantization.hpp"
#include "core/upsampling.hpp"
#include "core/views.hpp"

namespace tilefold {
namespace {

Operand operand_of(const ConstTensorView& tensor) { return make_operand(tensor, BlockedLayout::none, tensor.shape[1]); }

// Gives the layer's forward problem, with a stand-in for its output.
Problem check_tensors(Operator op, const BackwardTensors& t, const ConvOptions& options) {
  require(options.layout == BlockedLayout::none, "layout is ", options.layout, ", but gradients need plain tensors");
  require(options.weight_layout == BlockedLayout::none, "weight_layout is ", options.weight_layout,
          ", but gradients need plain tensors");
  if (upsamples(options)) {
    fail(ErrorCode::unsupported, "upsample is ", options.upsample,
         ", but such a layer has no backward pass: give the upsampled x, and sum dx over each element's copies");
  }
  check_desc(t.w, "w");
  if (is_integer(t.w.dtype))
    fail(ErrorCode::invalid_type, "w is ", t.w.dtype, ", but gradients need floating-point tensors");
  const TensorDesc y = output_desc(op, t.x, t.w, options);
  const auto check_like = [&](const TensorDesc& tensor, const char* name, const Dims& shape, const char* whose,
                              bool float32_too = false) {
    check_desc(tensor, name);
    require(tensor.device == y.device, name, " is on ", tensor.device, ", but must be on w's device, ", y.device);
    check_working_type(tensor, name, t.w, options, float32_too);
    require(tensor.shape == shape, name, " has shape ", tensor.shape, ", but needs ", whose, ", ", shape);
  };
  const auto check_gradient = [&](const std::optional<TensorView>& tensor, const char* name, const Dims& shape,
                                  const char* whose, bool float32_too = false) {
    if (!tensor) return;
    check_like(*tensor, name, shape, whose, float32_too);
    check_distinct(*tensor, name);
  };
  check_like(t.dy, "dy", y.shape, "the output's");
  if (t.y) check_like(*t.y, "y", y.shape, "the output's");
  if (t.preactivation) check_like(*t.preactivation, "preactivation", y.shape, "the output's");
  check_gradient(t.dx, "dx", t.x.shape, "x's");
  check_gradient(t.dw, "dw", t.w.shape, "w's", true);
  check_gradient(t.dbias, "dbias", {y.shape[1]}, "one value per output channel", true);
  check_gradient(t.dresidual, "dresidual", y.shape, "the output's");
  return make_problem(op, {t.x, t.w, {nullptr, y}}, options);
}

bool output_gives_slope(const Activation& activation) {
  using enum ActivationKind;
  const ActivationKind kind = activation.kind;
  return kind == leaky_relu ? activation.alpha >= 0 : kind != silu && kind != gelu && kind != hardswish;
}

float as_stored(DType dtype, float value) {
  double element = 0;
  store_element(dtype, &element, 0, value);
  return static_cast<float>(load_element(dtype, &element, 0));
}

// A dense tensor for the workspace, with its channels innermost unless the pixels of `model` lie closer.
ConstTensorView dense_like(const ConstTensorView& model) {
  const Operand operand = operand_of(model);
  const bool first = std::ranges::any_of(operand.stride, [&](int64_t stride) {
    return stride != 0 && std::abs(stride) < std::abs(operand.channel_stride);
  });
  return {nullptr,
          {model.dtype, model.shape, first ? MemoryFormat::channels_first : MemoryFormat::channels_last, model.device}};
}

size_t bytes_of(const TensorDesc& tensor) { return static_cast<size_t>(byte_range(tensor).end); }

Slope slope_of(const ConstTensorView& gradient, const Activation& activation) {
  Slope slope{.device = gradient.device,
              .batch = gradient.shape[0],
              .channels = gradient.shape[1],
              .gradient = operand_of(gradient),
              .saved = {},
              .result = {},
              .activation = activation};
  const int axes = gradient.shape.size();
  for (int i = 2; i < axes; ++i) slope.extent[kAxes - axes + i] = gradient.shape[i];
  return slope;
}

Slope input_slope_of(const ConstTensorView& gradient, const ConstTensorView& x, const ConstTensorView& result,
                     const Activation& activation) {
  Slope slope = slope_of(gradient, activation);
  slope.saved = operand_of(x);
  slope.result = operand_of(result);
  slope.has_result = true;
  return slope;
}

Slope output_slope_of(const BackwardTensors& t, const Epilogue& epilogue) {
  Slope slope = slope_of(t.dy, epilogue.activation);
  slope.scale = epilogue.output_scale;
  if (t.dbias) {
    slope.has_sum = true;
    slope.sum_dtype = t.dbias->dtype;
    slope.sum_stride = slope.channels > 1 ? t.dbias->strides[0] : 1;
  }
  Activation& activation = slope.activation;
  if (activation.kind == ActivationKind::none) return slope;
  require(t.preactivation || output_gives_slope(activation), "preactivation is missing, but the slope of ",
          activation.kind, activation.kind == ActivationKind::leaky_relu ? " with a negative slope" : "",
          " does not follow from its output");
  require(t.preactivation || t.y, "y and preactivation are missing, but the slope of ", activation.kind, " needs one");
  slope.saved_is_output = !t.preactivation;
  slope.saved = operand_of(t.preactivation ? *t.preactivation : *t.y);
  // A clamped output holds its bound as rounded to its own type.
  if (slope.saved_is_output && activation.kind == ActivationKind::clamp)
    activation = {activation.kind, as_stored(t.dy.dtype, activation.alpha), as_stored(t.dy.dtype, activation.beta)};
  return slope;
}

// The problem that takes the other way through the same weights.
Problem reversed(Problem problem) {
  problem.transposed = !problem.transposed;
  std::swap(problem.in_channels, problem.out_channels);
  std::swap(problem.w.in_stride, problem.w.out_stride);
  std::swap(problem.x, problem.y);
  for (Axis& axis : problem.axes) std::swap(axis.in, axis.out);
  return problem;
}

// How dw lies in memory, as the weights of a convolution. That is the order of a transposed layer's, reversed.
Weights gradient_weights(const ConstTensorView& dw, int64_t groups) {
  const Operand operand = operand_of(dw);
  return {.dtype = dw.dtype,
          .alignment = operand.alignment,
          .group_stride = groups > 1 ? dw.shape[0] / groups * operand.batch_stride : 0,
          .out_stride = operand.batch_stride,
          .in_stride = dw.shape[1] > 1 ? operand.channel_stride : 0,
          .stride = operand.stride};
}

}  // namespace

BackwardSteps make_backward_steps(Operator op, const BackwardTensors& t, const ConvOptions& options) {
  Problem layer = check_tensors(op, t, options);
  const Epilogue epilogue = std::exchange(layer.epilogue, {});
  const Activation before = std::exchange(layer.prologue, {}).activation;
  BackwardSteps steps{.device = layer.device, .transposed = layer.transposed};

  Slope slope = output_slope_of(t, epilogue);
  steps.uses_dz = (t.dx || t.dw) && (slope.activation.kind != ActivationKind::none || slope.scale != 1);
  layer.y = slope.gradient;
  if (t.dresidual || steps.uses_dz) {
    const bool repeats = slope.gradient.channel_stride == 0;  // as the gradient of a sum does
    const ConstTensorView model = repeats ? t.preactivation.value_or(t.y.value_or(t.dy)) : t.dy;
    const ConstTensorView dz = t.dresidual ? ConstTensorView(*t.dresidual) : dense_like(model);
    slope.has_result = true;
    slope.result = operand_of(dz);
    if (!t.dresidual) steps.dz_bytes = bytes_of(dz);
    if (steps.uses_dz) layer.y = slope.result;
  }
  if (slope.has_result || slope.has_sum) steps.output_slope = slope;

  if (t.dx) {
    steps.input_gradient = reversed(layer);
    steps.input_gradient->y = operand_of(*t.dx);
    if (before.kind != ActivationKind::none) steps.input_slope = input_slope_of(*t.dx, t.x, *t.dx, before);
  }
  if (!t.dw) return steps;
  if (before.kind != ActivationKind::none) {
    const ConstTensorView activated = dense_like(t.x);
    steps.activated_input = input_slope_of(t.x, t.x, activated, before);
    steps.activated_bytes = bytes_of(activated);
    layer.x = steps.activated_input->result;
  }
  steps.weight_gradient = layer.transposed ? reversed(layer) : layer;
  steps.weight_gradient->w = gradient_weights(*t.dw, layer.groups);
  return steps;
}

}  // namespace tilefold

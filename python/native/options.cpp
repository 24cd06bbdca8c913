// A layer's options. The package has checked the arguments' Python types; the library checks their values.
#include "bindings.hpp"
#include "core/blocked.hpp"
#include "core/problem.hpp"
#include "core/quantization.hpp"
#include "core/text.hpp"

namespace tilefold::python {
namespace {

using NamedActivation = std::optional<std::tuple<std::string, float, float>>;

// The layout of the activations, that of the weights with their plain shape, and the staged algorithm's buffers.
using Blocking = std::tuple<std::optional<std::string>, std::optional<std::tuple<std::string, Integers>>, Integers>;

Activation activation_of(const NamedActivation& named, const char* argument) {
  if (!named) return {};
  const auto& [name, alpha, beta] = *named;
  return {parse_activation(name, argument), alpha, beta};
}

void set_blocking(ConvOptions& options, const Blocking& blocking) {
  const auto& [layout, weights, buffers] = blocking;
  if (layout) options.layout = parse_layout(*layout, "layout");
  if (weights) {
    options.weight_layout = parse_layout(std::get<0>(*weights), "weight_layout");
    options.weight_shape = Dims(std::get<1>(*weights));
  }
  if (!buffers.empty()) options.buffers = {buffers.at(0), buffers.at(1)};
}

void make_options(Options* self, const Blocking& blocking, bool transposed, const Integers& stride,
                  const Integers& padding, const Integers& padding_end, AutoPad auto_pad, const Integers& dilation,
                  int64_t groups, const Integers& output_padding, const Integers& output_shape,
                  const NamedActivation& input_activation, float output_scale, const NamedActivation& activation,
                  const std::optional<std::string>& precision, const std::optional<std::string>& algorithm,
                  std::optional<size_t> workspace_limit, const Integers& upsample) {
  new (self) Options{transposed ? Operator::conv_transpose : Operator::conv,
                     {.stride = Dims(stride),
                      .padding = Dims(padding),
                      .padding_end = Dims(padding_end),
                      .auto_pad = auto_pad,
                      .dilation = Dims(dilation),
                      .groups = groups,
                      .output_padding = Dims(output_padding),
                      .output_shape = Dims(output_shape),
                      .input_activation = activation_of(input_activation, "input_activation"),
                      .output_scale = output_scale,
                      .activation = activation_of(activation, "activation"),
                      .precision = precision ? parse_precision(*precision, "precision") : Precision::automatic,
                      .algorithm = algorithm.value_or(""),
                      .workspace_limit = workspace_limit.value_or(ConvOptions().workspace_limit),
                      .upsample = Dims(upsample)}};
  set_blocking(self->options, blocking);
}

}  // namespace

void bind_options(nb::module_& module) {
  nb::enum_<AutoPad>(module, "PaddingMode")
      .value("fixed", AutoPad::none)
      .value("same_upper", AutoPad::same_upper)
      .value("same_lower", AutoPad::same_lower);

  nb::class_<Options>(module, "Options")
      .def("__init__", &make_options)
      .def("quantized",
           [](const Options& layer, int32_t x_zero_point, std::optional<float> x_scale, std::optional<float> y_scale,
              int32_t y_zero_point, bool half_away) {
             Options self{layer.op, layer.options};
             self.options.quantization = {x_zero_point, x_scale, y_scale, y_zero_point,
                                          half_away ? Rounding::half_away : Rounding::half_even};
             return self;
           })
      .def("check",
           [](const Options& self, const Layout& w, const OptionalLayout& bias, const OptionalLayout& w_scale,
              const OptionalLayout& w_zero_point) {
             check_layer(self.op,
                         {.w = view_of(w, "w"),
                          .bias = optional_view(bias, "bias"),
                          .w_scale = optional_view(w_scale, "w_scale"),
                          .w_zero_point = optional_view(w_zero_point, "w_zero_point")},
                         self.options);
           })
      .def("check_scales",
           [](const Options& self, Address scales, int64_t count) {
             const Quantization& q = self.options.quantization;
             check_weight_scales({pointer(scales), {DType::float32, {count}}}, q.x_scale.value_or(1),
                                 q.y_scale.value_or(1));
           })
      .def(
          "with_format",
          [](const Options& self, nb::object channels_last, bool stands_in) {
            return Options{self.op, self.options, std::move(channels_last), stands_in};
          },
          nb::arg().none(), nb::arg());
}

}  // namespace tilefold::python

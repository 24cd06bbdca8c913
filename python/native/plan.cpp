// Options and plans. The package has checked the arguments' Python types; the library checks their values.
#include "tilefold/plan.hpp"

#include "bindings.hpp"
#include "core/blocked.hpp"
#include "core/problem.hpp"
#include "core/quantization.hpp"
#include "core/text.hpp"
#include "openmp.hpp"
#include "measure/tune.hpp"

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

ConvOptions with_packing(ConvOptions options, bool every_call) {
  options.packs_every_call = every_call;
  return options;
}

// A Plan with the tensors that it was made for, so that a call passes only addresses.
class BoundPlan {
 public:
  BoundPlan(const Options& layer, const Layout& x, const Layout& w, const Layout& y, const OptionalLayout& bias,
            const OptionalLayout& residual, int openmp_threads, bool packs_every_call, const OptionalLayout& w_scale,
            const OptionalLayout& w_zero_point)
      : tensors_{view_of(x, "x"),
                 view_of(w, "w"),
                 view_of(y, "out"),
                 optional_view(bias, "bias"),
                 optional_view(residual, "residual"),
                 optional_view(w_scale, "w_scale"),
                 optional_view(w_zero_point, "w_zero_point")},
        openmp_(openmp_threads),
        plan_(layer.op, tensors_, with_packing(layer.options, packs_every_call), context(0)) {}

  [[nodiscard]] const Plan& plan() const { return plan_; }

  void pack(Address w, Address bias, Address packed, Address stream, Address w_scale, Address w_zero_point) {
    ConvTensors tensors = tensors_;
    tensors.w.data = pointer(w);
    if (tensors.bias) tensors.bias->data = pointer(bias);
    if (tensors.w_scale) tensors.w_scale->data = pointer(w_scale);
    if (tensors.w_zero_point) tensors.w_zero_point->data = pointer(w_zero_point);
    plan_.pack(tensors, {pointer(packed), plan_.info().packed_bytes}, context(stream));
  }

  void run(Address x, Address residual, Address y, Address packed, Address workspace, Address stream) {
    ConvTensors tensors = tensors_;
    tensors.x.data = pointer(x);
    tensors.y.data = pointer(y);
    if (tensors.residual) tensors.residual->data = pointer(residual);
    const Scratch scratch(tensors.x.device, workspace, plan_.info().workspace_bytes);
    plan_.run(tensors, {pointer(packed), plan_.info().packed_bytes}, scratch.buffer, context(stream));
  }

  /// Packs into the start of `memory`, and runs with the rest as the workspace.
  void run_once(Address x, Address w, Address bias, Address residual, Address y, Address memory, Address stream,
                Address w_scale, Address w_zero_point) {
    const AlgorithmInfo& info = plan_.info();
    const Scratch scratch(tensors_.x.device, memory, info.packed_bytes + info.workspace_bytes);
    const auto packed = reinterpret_cast<Address>(scratch.buffer.data);
    pack(w, bias, packed, stream, w_scale, w_zero_point);
    run(x, residual, y, packed, packed + info.packed_bytes, stream);
  }

  /// The seconds of each algorithm that ran these tensors right.
  std::vector<std::tuple<std::string, double>> tune(const Options& layer) {
    std::vector<std::tuple<std::string, double>> times;
    const auto heed_ctrl_c = [] {
      const nb::gil_scoped_acquire locked;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    };
    for (const Timing& timing : tune_with_pauses(layer.op, tensors_, layer.options, context(0), 0, heed_ctrl_c).all) {
      if (timing.failure.empty()) times.emplace_back(timing.algorithm, timing.seconds);
    }
    return times;
  }

 private:
  Context context(Address stream) { return {openmp_.concurrency() > 0 ? &openmp_ : nullptr, pointer(stream)}; }

  const ConvTensors tensors_;
  OpenMP openmp_;
  const Plan plan_;
};

}  // namespace

TensorView view_of(const Layout& layout, const char* name) {
  const auto& [shape, strides, dtype, device, misalignment] = layout;
  require(shape.size() <= Dims::kCapacity, name, " has ", shape.size(), " axes, but may have at most ",
          Dims::kCapacity);
  TensorView view;
  view.data = pointer(misalignment);
  view.device = device_of(device);
  view.shape = Dims(shape);
  view.strides = Dims(strides);
  for (const DType known :
       {DType::float32, DType::float16, DType::bfloat16, DType::float64, DType::int8, DType::uint8, DType::int32}) {
    view.dtype = known;
    if (cat(known) == dtype) return view;
  }
  fail(ErrorCode::invalid_type, name, " is ", dtype,
       ", but must be float32, float16, bfloat16 or float64, or in a quantised call int8, uint8 or int32");
}

std::optional<ConstTensorView> optional_view(const OptionalLayout& layout, const char* name) {
  if (!layout) return std::nullopt;
  return view_of(*layout, name);
}

nb::tuple tuple_of(const Dims& dims) { return nb::tuple(nb::cast(Integers(dims.begin(), dims.end()))); }

void bind_plan(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;

  nb::enum_<AutoPad>(module, "PaddingMode")
      .value("fixed", AutoPad::none)
      .value("same_upper", AutoPad::same_upper)
      .value("same_lower", AutoPad::same_lower);

  nb::class_<Options>(module, "Options")
      .def("__init__", &make_options)
      .def("quantized",
           [](Options self, int32_t x_zero_point, std::optional<float> x_scale, std::optional<float> y_scale,
              int32_t y_zero_point, bool half_away) {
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
      .def("output", [](const Options& self, const Layout& x, const Layout& w, std::optional<bool> channels_last) {
        const TensorView x_view = view_of(x, "x");
        TensorDesc y = output_desc(self.op, x_view, view_of(w, "w"), self.options);
        if (channels_last) {
          y = {y.dtype, y.shape, *channels_last ? MemoryFormat::channels_last : MemoryFormat::channels_first, y.device};
        }
        return nb::make_tuple(tuple_of(y.shape), tuple_of(y.strides), cat(y.dtype));
      });

  nb::class_<BoundPlan>(module, "Plan")
      .def(nb::init<const Options&, const Layout&, const Layout&, const Layout&, const OptionalLayout&,
                    const OptionalLayout&, int, bool, const OptionalLayout&, const OptionalLayout&>())
      .def("info",
           [](const BoundPlan& self) {
             const AlgorithmInfo& info = self.plan().info();
             return nb::make_tuple(info.name, info.detail, info.packed_format, info.packed_bytes, info.workspace_bytes);
           })
      .def(
          "compile", [](const BoundPlan& self) { self.plan().compile(); }, Unlocked())
      .def("pack", &BoundPlan::pack, Unlocked())
      .def("tune", &BoundPlan::tune, Unlocked())
      .def("run", &BoundPlan::run, Unlocked())
      .def("run_once", &BoundPlan::run_once, Unlocked());
}

}  // namespace tilefold::python

// The operators that manage their own memory, on top of Plan.
#include "tilefold/conv.hpp"

#include "core/quantization.hpp"
#include "core/views.hpp"
#include "dispatch/backends.hpp"
#include "operators/layer_state.hpp"

namespace tilefold {
namespace {

// The tensors beside w that packing reads.
constexpr std::array<std::pair<std::optional<ConstTensorView> ConvTensors::*, const char*>, 3> kPerChannel{
    {{&ConvTensors::bias, "bias"}, {&ConvTensors::w_scale, "w_scale"}, {&ConvTensors::w_zero_point, "w_zero_point"}}};

void run_once(Operator op, const ConvTensors& tensors, ConvOptions options, const Context& context) {
  options.packs_every_call = true;
  const Plan plan(op, tensors, options, context);
  check_apart_from_weights(tensors);
  pack_and_run(plan, tensors, context);
}

// A private copy of a tensor, with the same strides.
struct Snapshot {
  Snapshot(const ConstTensorView& tensor, const char* name, const Context& context, const Allocator& allocator) {
    check_address(tensor, name);
    const ByteRange range = byte_range(tensor);
    const auto bytes = static_cast<size_t>(range.end - range.begin);
    memory = allocator ? allocator(tensor.device, bytes) : Memory(tensor.device, bytes);
    copy_memory(tensor.device, memory.data(), static_cast<const char*>(tensor.data) + range.begin, bytes, context);
    view = {static_cast<const char*>(memory.data()) - range.begin, tensor};
  }

  Memory memory;
  ConstTensorView view;
};

}  // namespace

void check_apart_from_weights(const ConvTensors& tensors) {
  require(!may_overlap(tensors.y, tensors.w), "the output at address ", tensors.y.data, " must not overlap w");
  for (const auto& [member, name] : kPerChannel) {
    const std::optional<ConstTensorView>& tensor = tensors.*member;
    require(!tensor || !may_overlap(tensors.y, *tensor), "the output at address ", tensors.y.data, " must not overlap ",
            name);
  }
}

void conv(const ConvTensors& tensors, const ConvOptions& options, const Context& context) {
  run_once(Operator::conv, tensors, options, context);
}

void conv_transpose(const ConvTensors& tensors, const ConvOptions& options, const Context& context) {
  run_once(Operator::conv_transpose, tensors, options, context);
}

Layer::Layer(Operator op, const ConstTensorView& w, const std::optional<ConstTensorView>& bias,
             const ConvOptions& options, const Context& context)
    : Layer(op, ConvTensors{.w = w, .bias = bias}, options, context) {}

Layer::Layer(Operator op, const ConvTensors& weights, const ConvOptions& options, const Context& context)
    : state_(std::make_shared<State>(op, weights, options, context, nullptr)) {}

Layer::State::State(Operator op, const ConvTensors& given, const ConvOptions& options, const Context& context,
                    const Allocator& allocator)
    : op(op), options(options) {
  const ConstTensorView& w = given.w;
  check_layer(op, given, options);
  if (!options.algorithm.empty()) find_algorithm(algorithms_for(w.device.kind), options.algorithm, w.device);
  if (given.w_scale && is_8_bit(w.dtype)) {
    const Snapshot on_host(*given.w_scale, "w_scale", context,
                           [](Device, size_t bytes) { return Memory(Device{}, bytes); });
    check_weight_scales(on_host.view, options.quantization.x_scale.value_or(1),
                        options.quantization.y_scale.value_or(1));
  }
  const auto keep = [&](const ConstTensorView& tensor, const char* name) {
    Snapshot snapshot(tensor, name, context, allocator);
    copies.push_back(std::move(snapshot.memory));
    return snapshot.view;
  };
  weights.w = keep(w, "w");
  for (const auto& [member, name] : kPerChannel) {
    if (const auto& tensor = given.*member) weights.*member = keep(*tensor, name);
  }
}

TensorDesc Layer::output_desc(const TensorDesc& x) const {
  return tilefold::output_desc(state_->op, x, state_->weights.w, state_->options);
}

Plan Layer::plan(const ConstTensorView& x, const TensorView& y, const std::optional<ConstTensorView>& residual,
                 const Context& context) const {
  return {state_->op, state_->tensors(x, y, residual), state_->options, context};
}

TuneResult Layer::tune(const TensorDesc& x, const TensorDesc& y, const Context& context, double seconds) const {
  return tilefold::tune(state_->op, state_->tensors({nullptr, x}, {nullptr, y}, {}), state_->options, context, seconds);
}

void Layer::run(const ConstTensorView& x, const TensorView& y, const std::optional<ConstTensorView>& residual,
                const Context& context, Buffer workspace) const {
  const ConvTensors tensors = state_->tensors(x, y, residual);
  state_->packed.run(Plan(state_->op, tensors, state_->options, context), tensors, context, {}, workspace);
}

}  // namespace tilefold

// The operators that manage their own memory, on top of Plan.
#include "tilefold/conv.hpp"

#include "core/process.hpp"
#include "core/quantization.hpp"
#include "core/views.hpp"
#include "cuda/runtime/device.hpp"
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
  require(!may_overlap(tensors.y, tensors.w), "the output at address ", tensors.y.data, " must not overlap w");
  for (const auto& [member, name] : kPerChannel) {
    const std::optional<ConstTensorView>& tensor = tensors.*member;
    require(!tensor || !may_overlap(tensors.y, *tensor), "the output at address ", tensors.y.data, " must not overlap ",
            name);
  }
  const size_t packed_bytes = plan.info().packed_bytes, workspace_bytes = plan.info().workspace_bytes;
  const Memory memory = Memory::scratch(tensors.w.device, packed_bytes + workspace_bytes, context);
  const Buffer packed{memory.data(), packed_bytes};
  plan.pack(tensors, packed, context);
  plan.run(tensors, packed, {static_cast<char*>(memory.data()) + packed_bytes, workspace_bytes}, context);
}

// A private copy of a tensor, with the same strides, on its own device or on the host.
struct Snapshot {
  Snapshot(const ConstTensorView& tensor, const char* name, const Context& context, bool to_host = false) {
    check_address(tensor, name);
    const ByteRange range = byte_range(tensor);
    const auto bytes = static_cast<size_t>(range.end - range.begin);
    memory = Memory(to_host ? Device{} : tensor.device, bytes);
    copy_memory(tensor.device, memory.data(), static_cast<const char*>(tensor.data) + range.begin, bytes, context);
    view = {static_cast<const char*>(memory.data()) - range.begin, tensor};
  }

  Memory memory;
  ConstTensorView view;
};

}  // namespace

void conv(const ConvTensors& tensors, const ConvOptions& options, const Context& context) {
  run_once(Operator::conv, tensors, options, context);
}

void conv_transpose(const ConvTensors& tensors, const ConvOptions& options, const Context& context) {
  run_once(Operator::conv_transpose, tensors, options, context);
}

// Threads that meet a new format together each pack it, and all but the first drop their copy: none waits on a lock.
Buffer Layer::State::packed_for(const Plan& plan, const ConvTensors& tensors, const Context& context,
                                const std::string& variant) {
  const std::string format = plan.info().packed_format + variant;
  {
    const std::lock_guard lock(brief_lock());
    if (const auto found = packed.find(format); found != packed.end()) return found->second.buffer();
  }
  const Device device = weights.w.device;
  Memory memory = Memory::lasting(device, plan.info().packed_bytes);
  if (device.kind == DeviceKind::cuda) {
    // On a stream of its own, so that the result is there for every stream, even if the caller's is being captured.
    const cuda::Stream stream(device.index);
    plan.pack(tensors, memory.buffer(), {.stream = stream.handle()});
    stream.wait();
  } else {
    plan.pack(tensors, memory.buffer(), context);
  }
  const std::lock_guard lock(brief_lock());
  return packed.try_emplace(format, std::move(memory)).first->second.buffer();
}

Layer::Layer(Operator op, const ConstTensorView& w, const std::optional<ConstTensorView>& bias,
             const ConvOptions& options, const Context& context)
    : Layer(op, ConvTensors{.w = w, .bias = bias}, options, context) {}

Layer::Layer(Operator op, const ConvTensors& weights, const ConvOptions& options, const Context& context) {
  const ConstTensorView& w = weights.w;
  check_layer(op, weights, options);
  if (!options.algorithm.empty()) find_algorithm(algorithms_for(w.device.kind), options.algorithm, w.device);
  if (weights.w_scale && is_8_bit(w.dtype)) {
    check_weight_scales(Snapshot(*weights.w_scale, "w_scale", context, true).view,
                        options.quantization.x_scale.value_or(1), options.quantization.y_scale.value_or(1));
  }
  state_ = std::make_shared<State>(State{op, options});
  const auto keep = [&](const ConstTensorView& tensor, const char* name) {
    Snapshot snapshot(tensor, name, context);
    state_->copies.push_back(std::move(snapshot.memory));
    return snapshot.view;
  };
  state_->weights.w = keep(w, "w");
  for (const auto& [member, name] : kPerChannel) {
    if (const auto& tensor = weights.*member) state_->weights.*member = keep(*tensor, name);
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
  const Plan plan(state_->op, tensors, state_->options, context);
  const Buffer packed = state_->packed_for(plan, tensors, context);
  const bool given = workspace.data != nullptr;
  const Memory own = Memory::scratch(x.device, given ? 0 : plan.info().workspace_bytes, context);
  plan.run(tensors, packed, given ? workspace : own.buffer(), context);
}

}  // namespace tilefold

// The operators that manage their own memory, on top of Plan.
#include "tilefold/conv.hpp"

#include <map>

#include "core/process.hpp"
#include "core/views.hpp"
#include "cuda/device.hpp"
#include "operators/backends.hpp"
#include "operators/memory.hpp"

namespace tilefold {
namespace {

void run_once(Operator op, const ConvTensors& tensors, const ConvOptions& options, const Context& context) {
  const Plan plan(op, tensors, options, context);
  require(!may_overlap(tensors.y, tensors.w), "the output at address ", tensors.y.data, " must not overlap w");
  require(!tensors.bias || !may_overlap(tensors.y, *tensors.bias), "the output at address ", tensors.y.data,
          " must not overlap bias");
  const size_t packed_bytes = plan.info().packed_bytes, workspace_bytes = plan.info().workspace_bytes;
  const Memory memory = Memory::scratch(tensors.w.device, packed_bytes + workspace_bytes, context);
  const Buffer packed{memory.data(), packed_bytes};
  plan.pack(tensors, packed, context);
  plan.run(tensors, packed, {static_cast<char*>(memory.data()) + packed_bytes, workspace_bytes}, context);
}

// A private copy of a tensor, with the same strides.
struct Snapshot {
  Snapshot(const ConstTensorView& tensor, const char* name, const Context& context) {
    check_address(tensor, name);
    const ByteRange range = byte_range(tensor);
    const auto bytes = static_cast<size_t>(range.end - range.begin);
    memory = Memory(tensor.device, bytes);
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

struct Layer::State {
  Operator op;
  ConvOptions options;
  Snapshot w;
  std::optional<Snapshot> bias{};
  std::map<std::string, Memory> packed{};  // by format; guarded by brief_lock(), and never erased from

  [[nodiscard]] ConvTensors tensors(const ConstTensorView& x, const TensorView& y,
                                    const std::optional<ConstTensorView>& residual) const {
    return {x, w.view, y, bias ? std::optional(bias->view) : std::nullopt, residual};
  }

  // Threads that meet a new format together each pack it, and all but the first drop their copy: none waits on a lock.
  Buffer packed_for(const Plan& plan, const ConvTensors& tensors, const Context& context) {
    const std::string& format = plan.info().packed_format;
    {
      const std::lock_guard lock(brief_lock());
      if (const auto found = packed.find(format); found != packed.end()) return found->second.buffer();
    }
    const Device device = w.view.device;
    Memory memory(device, plan.info().packed_bytes);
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
};

Layer::Layer(Operator op, const ConstTensorView& w, const std::optional<ConstTensorView>& bias,
             const ConvOptions& options, const Context& context) {
  check_layer(op, w, bias ? &*bias : nullptr, options);
  if (!options.algorithm.empty()) find_algorithm(algorithms_for(w.device.kind), options.algorithm, w.device);
  state_ = std::make_shared<State>(State{op, options, Snapshot(w, "w", context)});
  if (bias) state_->bias.emplace(*bias, "bias", context);
}

TensorDesc Layer::output_desc(const TensorDesc& x) const {
  return tilefold::output_desc(state_->op, x, state_->w.view, state_->options);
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

#include "runner/runner.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <utility>

#include "cpu/backend.hpp"
#include "cpu/pointwise/pass_kernel.hpp"
#include "cuda/pointwise/pass_kernel.hpp"
#include "dispatch/addresses.hpp"
#include "dispatch/backends.hpp"

namespace tilefold {
namespace {

// All that the packed bytes depend on, besides the tensors and the algorithm's format.
std::string variant_of(const graph::ConvStep& step) {
  const ConvOptions& o = step.options;
  return cat("graph ", step.op, o.stride, o.padding, o.padding_end, o.dilation, o.output_padding, o.upsample, o.groups,
             ' ', o.precision, ' ', step.x.dtype);
}

}  // namespace

Runner::Runner(graph::Schedule schedule, Device device, const Context& context, std::span<const int> frozen)
    : schedule_(std::move(schedule)), device_(device) {
  const Target target = target_for(device, context);
  for (const graph::Step& step : schedule_.steps) {
    size_t scratch = 0;
    if (const auto* conv = std::get_if<graph::ConvStep>(&step)) {
      Layer layer = prepare(*conv, context, frozen);
      scratch = layer.plan.info().workspace_bytes + (layer.kept_as ? 0 : layer.plan.info().packed_bytes);
      steps_.emplace_back(std::move(layer));
    } else {
      const auto& pass = std::get<graph::Pass>(step);
      std::unique_ptr<const graph::PassKernel> kernel =
          device.kind == DeviceKind::cuda ? cuda::make_pass_kernel(pass, device.index, target)
                                          : cpu::make_pass_kernel(pass, cpu::active_isa().pointwise, target.workers);
      if (kernel->workspace_bytes() > 0) scratch = kernel->workspace_bytes() + kBufferAlignment - 1;
      steps_.emplace_back(std::move(kernel));
    }
    scratch_bytes_.push_back(static_cast<int64_t>(scratch));
    buffers_of_step_.push_back(graph::buffers_of(step));
    size_t& inputs = inputs_of_step_.emplace_back();
    for (const int buffer : buffers_of_step_.back()) {
      if (buffer < schedule_.inputs) inputs = std::max<size_t>(inputs, buffer + 1);
    }
  }
  memory_ = graph::plan_memory(schedule_, scratch_bytes_);
}

Runner::Layer Runner::prepare(const graph::ConvStep& step, const Context& context, std::span<const int> frozen) const {
  ConvTensors tensors{stand_in(step.x, device_), stand_in(step.w, device_), stand_in(step.y, device_)};
  if (step.bias) tensors.bias = stand_in(*step.bias, device_);
  if (step.residual) tensors.residual = stand_in(*step.residual, device_);
  if (step.scale) tensors.w_scale = stand_in(*step.scale, device_);
  // What a run computes for itself is new each time.
  const bool keeps = std::find(frozen.begin(), frozen.end(), step.w.buffer) != frozen.end() && !step.scale &&
                     (!step.bias || step.bias->buffer < schedule_.inputs);
  ConvOptions options = step.options;
  options.packs_every_call = !keeps;
  return {tensors, Plan(step.op, tensors, options, context), keeps ? std::optional(variant_of(step)) : std::nullopt};
}

const AlgorithmInfo* Runner::algorithm(size_t step) const {
  const auto* layer = std::get_if<Layer>(&steps_.at(step));
  return layer != nullptr ? &layer->plan.info() : nullptr;
}

void Runner::compile() const {
  if (device_.kind != DeviceKind::cuda) return;
  // Neighbours often share a program, and would wait for each other. So threads take steps that lie far apart.
  const size_t threads = std::clamp<size_t>(std::thread::hardware_concurrency(), 1, std::max<size_t>(steps_.size(), 1));
  const size_t share = (steps_.size() + threads - 1) / threads;
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t turn = next++; turn < threads * share; turn = next++) {
      const size_t step = turn % threads * share + turn / threads;
      if (step >= steps_.size()) continue;
      if (const auto* layer = std::get_if<Layer>(&steps_[step])) layer->plan.compile();
      if (const auto* kernel = std::get_if<1>(&steps_[step])) (*kernel)->compile();
    }
  };
  std::vector<std::future<void>> others;
  // Where no thread can be started, its work is done when it is waited for.
  while (others.size() + 1 < threads) others.push_back(std::async(work));
  work();
  for (std::future<void>& other : others) other.get();
}

void Runner::convolve(const graph::ConvStep& step, const Layer& layer, std::span<void* const> buffers, Buffer scratch,
                      RunHost& host, const Context& context) {
  const auto locate = [&](const graph::Place& place) {
    return address_of(place, reinterpret_cast<uintptr_t>(buffers[place.buffer]));
  };
  ConvTensors tensors = layer.tensors;
  tensors.x.data = locate(step.x), tensors.w.data = locate(step.w), tensors.y.data = locate(step.y);
  if (step.bias) tensors.bias->data = locate(*step.bias);
  if (step.residual) tensors.residual->data = locate(*step.residual);
  if (step.scale) tensors.w_scale->data = locate(*step.scale);
  if (!layer.kept_as) return pack_and_run(layer.plan, tensors, context, scratch);
  const RunHost::Kept kept = host.kept(step.w.buffer, step.bias ? step.bias->buffer : graph::kNone);
  kept.packed->run(layer.plan, tensors, context, {*layer.kept_as, kept.version, kept.allocator}, scratch);
}

void Runner::run(std::span<const void* const> inputs, RunHost& host, const Context& given, Progress& progress) const {
  require(std::cmp_less_equal(inputs.size(), schedule_.inputs), "a graph has ", schedule_.inputs, " inputs, but got ",
          inputs.size());
  const Context context = complete(given, device_);
  auto& [step, blocks, buffers] = progress;
  blocks.resize(memory_.block_bytes.size());
  buffers.resize(memory_.block_of_buffer.size());
  std::transform(inputs.begin(), inputs.end(), blocks.begin(),
                 [](const void* input) { return const_cast<void*>(input); });
  for (; step < steps_.size() && inputs_of_step_[step] <= inputs.size(); ++step) {
    const graph::MemoryPlan::Turn& turn = memory_.turns[step];
    for (const int block : turn.taken) blocks[block] = host.take(block);
    for (const int buffer : buffers_of_step_[step]) buffers[buffer] = blocks[memory_.block_of_buffer[buffer]];
    const Buffer scratch{turn.scratch == graph::kNone ? nullptr : blocks[turn.scratch],
                         static_cast<size_t>(scratch_bytes_[step])};
    if (const auto* layer = std::get_if<Layer>(&steps_[step])) {
      convolve(std::get<graph::ConvStep>(schedule_.steps[step]), *layer, buffers, scratch, host, context);
    } else {
      std::get<1>(steps_[step])->run(buffers, aligned_start(scratch, scratch.bytes, "workspace"), context);
    }
    for (const int block : turn.returned) host.give_back(block);
  }
}

}  // namespace tilefold

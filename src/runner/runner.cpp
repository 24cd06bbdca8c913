#include "runner/runner.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <thread>
#include <utility>

#include "core/integer.hpp"
#include "core/side_by_side.hpp"
#include "cpu/backend.hpp"
#include "cpu/pointwise/pass_kernel.hpp"
#include "cuda/pointwise/pass_kernel.hpp"
#include "cuda/pointwise/tail.hpp"
#include "dispatch/addresses.hpp"
#include "dispatch/backends.hpp"
#include "graph/merging/fp8_inputs.hpp"
#include "graph/merging/tail.hpp"
#include "runner/lean_plan.hpp"

namespace tilefold {
namespace {

// Winograd's packed weights are up to seven times the plain ones. Constant weights of this many elements get those only
// where a single run would repay making them, which is where the tensors are large too.
constexpr int64_t kLargeWeights = 1'000'000;

// All that the packed bytes depend on, besides the tensors and the algorithm's format.
std::string variant_of(const graph::ConvStep& step) {
  const ConvOptions& o = step.options;
  return cat("graph ", step.op, o.stride, o.padding, o.padding_end, o.dilation, o.output_padding, o.upsample, o.groups,
             ' ', o.precision, ' ', step.x.dtype, ' ', step.y.dtype, ' ', o.quantization.y_zero_point, ' ',
             std::bit_cast<uint32_t>(o.quantization.y_scale.value_or(0)));
}

// Extents that differ a little often have different winners that are about as fast, and each would need its own packed
// weights. So shared weights take the winner for the nearest of a few sizes, each some ten times the last.
std::string algorithm_for_like_sizes(Operator op, ConvTensors tensors, ConvOptions options, const Context& context) {
  constexpr double kOctaves[] = {3, 2, 1};
  constexpr int64_t kLeastRounded = 16;
  Dims shape = tensors.x.shape;
  const double octaves = kOctaves[shape.size() - 3];
  for (int axis = 2; axis < shape.size(); ++axis) {
    const auto rounded = static_cast<int64_t>(std::exp2(octaves * std::round(std::log2(shape[axis]) / octaves)));
    if (shape[axis] >= kLeastRounded) shape[axis] = rounded;
  }
  options.output_shape = {};
  tensors.x = {nullptr, {tensors.x.dtype, shape, MemoryFormat::channels_last}};
  tensors.y = {nullptr,
               {tensors.y.dtype, output_desc(op, tensors.x, tensors.w, options).shape, MemoryFormat::channels_last}};
  tensors.residual.reset();
  return Plan(op, tensors, options, context).info().name;
}

Plan plan_for(const graph::ConvStep& step, const ConvTensors& tensors, const ConvOptions& options,
              const Context& context) {
  if (step.weights == graph::Weights::shared) {
    try {
      ConvOptions pinned = options;
      pinned.algorithm = algorithm_for_like_sizes(step.op, tensors, options, context);
      return {step.op, tensors, pinned, context};
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the layer does not fit that size, or its winner this one
    }
  }
  return {step.op, tensors, options, context};
}

// Extends `steady` from the inputs to all buffers.
void spread_changes(const graph::Schedule& schedule, std::vector<bool>& steady) {
  steady.resize(schedule.buffer_bytes.size(), true);
  for (const graph::Step& step : schedule.steps) {
    if (std::ranges::all_of(graph::buffers_of(step), [&](int buffer) { return bool{steady[buffer]}; })) continue;
    if (const auto* conv = std::get_if<graph::ConvStep>(&step)) {
      steady[conv->y.buffer] = false;
      if (conv->tail && conv->tail->beside) steady[conv->tail->beside->buffer] = false;
      continue;
    }
    const auto& pass = std::get<graph::Pass>(step);
    for (const graph::Store& store : pass.stores) steady[store.access.buffer] = false;
    if (pass.moments) steady[pass.moments->mean_buffer] = steady[pass.moments->variance_buffer] = false;
  }
}

size_t planning_threads(Device device) {
  return device.kind == DeviceKind::cuda ? std::max(std::thread::hardware_concurrency(), 1U) : 1;
}

}  // namespace

Runner::Runner(graph::Schedule schedule, Device device, const Context& context, std::span<const int> frozen)
    : Runner(std::move(schedule), device, context,
             Setup{.frozen = frozen,
                   .pool = device.kind == DeviceKind::cpu ? graph::Pool::arena : graph::Pool::blocks,
                   .compiles = true}) {}

Runner::Runner(graph::Schedule schedule, Device device, const Context& context, Setup setup)
    : schedule_(std::move(schedule)), device_(device) {
  if (device.kind == DeviceKind::cuda) take_tails(context, setup), take_fp8_inputs(context, setup);
  if (!setup.steady.empty()) spread_changes(schedule_, setup.steady);
  steps_.resize(schedule_.steps.size());
  side_by_side(steps_.size(), planning_threads(device), [&](size_t step) {
    steps_[step] = prepare(schedule_.steps[step], context, setup);
    if (setup.compiles) compile(steps_[step]);
  });
  std::vector<int64_t> scratch_bytes;
  scratch_bytes.reserve(steps_.size());
  for (Prepared& step : steps_) {
    scratch_bytes.push_back(static_cast<int64_t>(step.scratch_bytes));
    if (step.layer && step.layer->new_code) remember_plan(step.layer->new_code->first, step.layer->new_code->second);
    if (!step.packed_at) continue;
    step.packed_at = steady_bytes_;
    steady_bytes_ += round_up(static_cast<int64_t>(step.layer->plan.info().packed_bytes), kBufferAlignment);
  }
  memory_ = graph::plan_memory(schedule_, scratch_bytes, setup.pool, setup.released);
}

// The choices of algorithms are remembered, so these layers are not searched again.
void Runner::take_tails(const Context& context, const Setup& setup) {
  std::vector<graph::TailOffer> offers = graph::find_tails(schedule_);
  side_by_side(offers.size(), planning_threads(device_), [&](size_t i) {
    if (!plan_layer(offers[i].merged, context, setup).tail) offers[i].merged.tail.reset();
  });
  std::erase_if(offers, [](const graph::TailOffer& offer) { return !offer.merged.tail; });
  graph::take_tails(schedule_, offers);
}

void Runner::take_fp8_inputs(const Context& context, const Setup& setup) {
  const std::vector<graph::Fp8Input> inputs = graph::find_fp8_inputs(schedule_);
  std::vector<char> gains(inputs.size());
  side_by_side(inputs.size(), planning_threads(device_), [&](size_t i) {
    const auto& step = std::get<graph::ConvStep>(schedule_.steps[inputs[i].conv]);
    const Layer own = plan_layer(step, context, setup);
    const std::optional<Plan> other = PlanSteps::with_x_in_fp8(own.plan, step.op, own.tensors, step.options);
    gains[i] = other && other->info().estimated_seconds < own.plan.info().estimated_seconds;
  });
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (gains[i] != 0) graph::take_fp8_input(schedule_, inputs[i]);
  }
}

void Runner::compile() const {
  side_by_side(steps_.size(), planning_threads(device_), [&](size_t step) { compile(steps_[step]); });
}

void Runner::compile(const Prepared& step) {
  if (step.layer) step.layer->plan.compile();
  if (step.pass) step.pass->compile();
  for (const Runner& kind : step.kinds) kind.compile();
}

Runner::Prepared Runner::prepare(const graph::Step& step, const Context& context, const Setup& setup) const {
  Prepared made;
  if (const auto* conv = std::get_if<graph::ConvStep>(&step)) {
    const auto is_steady = [&](const std::optional<graph::Place>& place) {
      return !place || setup.steady[place->buffer];
    };
    const bool steady = !setup.steady.empty() && is_steady(conv->w) && is_steady(conv->bias) && is_steady(conv->scale);
    // Under a limit, what a plan needs must not depend on earlier ones.
    const bool takes_known = setup.compiles && device_.kind == DeviceKind::cuda;
    const Layer& layer = made.layer.emplace(plan_layer(*conv, context, setup, steady, takes_known));
    // `take_tails` asked the same chooser, which another thread may have given a new tuning since.
    require(!conv->tail || layer.tail, "the tuning changed while a graph was planned, so that ", layer.plan.info().name,
            " cannot do the work that was fused into it");
    if (steady) made.packed_at = 0;
    made.scratch_bytes =
        layer.plan.info().workspace_bytes + (layer.kept_as || steady ? 0 : layer.plan.info().packed_bytes);
  } else if (const auto* pass = std::get_if<graph::Pass>(&step)) {
    const Target target = target_for(device_, context);
    made.pass = device_.kind == DeviceKind::cuda
                    ? cuda::make_pass_kernel(*pass, device_.index, target)
                    : cpu::make_pass_kernel(*pass, cpu::active_isa().pointwise, target.workers);
    if (made.pass->workspace_bytes() > 0) made.scratch_bytes = made.pass->workspace_bytes() + kBufferAlignment - 1;
  } else {
    plan_sweep(std::get<graph::Sweep>(step), context, setup.most_packed_bytes, made);
  }
  made.buffers = graph::buffers_of(step);
  for (const int buffer : made.buffers) {
    if (buffer < schedule_.inputs) made.inputs = std::max<size_t>(made.inputs, buffer + 1);
  }
  return made;
}

Runner::Layer Runner::plan_layer(const graph::ConvStep& step, const Context& context, const Setup& setup, bool steady,
                                 bool takes_known) const {
  ConvTensors tensors{stand_in(step.x, device_), stand_in(step.w, device_), stand_in(step.y, device_)};
  if (step.bias) tensors.bias = stand_in(*step.bias, device_);
  if (step.residual) tensors.residual = stand_in(*step.residual, device_);
  if (step.scale) tensors.w_scale = stand_in(*step.scale, device_);
  if (step.levels) step.levels->add_to(tensors);
  // What a run computes for itself is new each time.
  const bool keeps = std::ranges::count(setup.frozen, step.w.buffer) > 0 && !step.scale &&
                     (!step.bias || step.bias->buffer < schedule_.inputs);
  ConvOptions options = step.options;
  const bool is_large = step.weights != graph::Weights::changing && tensors.w.elements() >= kLargeWeights;
  options.packs_every_call = (!keeps && !steady) || is_large;
  Layer layer{tensors, plan_for(step, tensors, options, context),
              keeps ? std::optional(variant_of(step)) : std::nullopt};
  if (!keeps) layer.plan = with_packed_within(setup.most_packed_bytes, layer.plan, step.op, tensors, options, context);
  if (step.x_in_fp8) layer.plan = PlanSteps::with_x_in_fp8(layer.plan, step.op, tensors, options).value();
  const std::optional<cuda::TailSource> source = step.tail ? cuda::write_tail(*step.tail, step.y.dtype) : std::nullopt;
  if (takes_known) {
    const SizedLayer sized{cat(device_, variant_of(step), step.w.shape, layer.plan.info().name, options.activation.kind,
                               options.input_activation.kind, step.residual.has_value(), source ? source->macros : ""),
                           tensors.y.elements()};
    if (std::optional<Plan> known = PlanSteps::by_code_of(known_plans(sized), layer.plan, step.op, tensors, options)) {
      layer.plan = std::move(*known);
    } else {
      layer.new_code = {sized, layer.plan};
    }
  }
  if (std::optional<Plan> longer = source ? PlanSteps::with_tail(layer.plan, source->macros) : std::nullopt)
    layer.plan = std::move(*longer), layer.tail = source->slots;
  return layer;
}

const AlgorithmInfo* Runner::algorithm(size_t step) const {
  const std::optional<Layer>& layer = steps_.at(step).layer;
  return layer ? &layer->plan.info() : nullptr;
}

ConvTensors Runner::tensors_of(const graph::ConvStep& step, const Layer& layer, std::span<void* const> buffers) {
  const auto locate = [&](const graph::Place& place) {
    return address_of(place, reinterpret_cast<uintptr_t>(buffers[place.buffer]));
  };
  ConvTensors tensors = layer.tensors;
  tensors.x.data = locate(step.x), tensors.w.data = locate(step.w), tensors.y.data = locate(step.y);
  if (step.bias) tensors.bias->data = locate(*step.bias);
  if (step.residual) tensors.residual->data = locate(*step.residual);
  if (step.scale) tensors.w_scale->data = locate(*step.scale);
  return tensors;
}

TailSlots Runner::tail_of(const graph::ConvStep& step, const Layer& layer, std::span<void* const> buffers) {
  if (!step.tail || !layer.tail) return {};
  const auto locate = [&](const graph::Place& place) {
    return reinterpret_cast<int64_t>(address_of(place, reinterpret_cast<uintptr_t>(buffers[place.buffer])));
  };
  TailSlots slots = *layer.tail;
  if (step.tail->beside) slots[0] = locate(*step.tail->beside) - locate(step.y);
  std::ranges::transform(step.tail->vectors, slots.begin() + 1, locate);
  return slots;
}

void Runner::convolve(const graph::ConvStep& step, const Layer& layer, std::span<void* const> buffers, Buffer scratch,
                      RunHost& host, const Context& context) {
  const ConvTensors tensors = tensors_of(step, layer, buffers);
  const TailSlots tail = tail_of(step, layer, buffers);
  if (!layer.kept_as) return pack_and_run(layer.plan, tensors, context, scratch, &tail);
  const RunHost::Kept kept = host.kept(step.w.buffer, step.bias ? step.bias->buffer : graph::kNone);
  kept.packed->run(layer.plan, tensors, context, {*layer.kept_as, kept.version, kept.allocator}, scratch, &tail);
}

void Runner::run(std::span<const void* const> inputs, RunHost& host, const Context& given, Progress& progress) const {
  require(std::cmp_less_equal(inputs.size(), schedule_.inputs), "a graph has ", schedule_.inputs, " inputs, but got ",
          inputs.size());
  const Context context = complete(given, device_);
  std::vector<void*>&blocks = progress.blocks, &buffers = progress.buffers;
  if (progress.arena.data() == nullptr)
    progress.arena = Memory::scratch({}, static_cast<size_t>(memory_.arena_bytes), {});
  blocks.resize(memory_.block_bytes.size());
  buffers.resize(memory_.buffers.size());
  std::transform(inputs.begin(), inputs.end(), blocks.begin(),
                 [](const void* input) { return const_cast<void*>(input); });
  const auto locate = [&](const graph::MemoryPlan::Spot& spot) -> void* {
    return spot.block == graph::MemoryPlan::kArena ? static_cast<char*>(progress.arena.data()) + spot.offset
                                                   : blocks[spot.block];
  };
  for (size_t& at = progress.step; at < steps_.size() && steps_[at].inputs <= inputs.size(); ++at) {
    const Prepared& step = steps_[at];
    const graph::MemoryPlan::Turn& turn = memory_.turns[at];
    for (const int block : turn.taken) blocks[block] = host.take(block);
    for (const int buffer : step.buffers) buffers[buffer] = locate(memory_.buffers[buffer]);
    const Buffer scratch{step.scratch_bytes > 0 ? locate(turn.scratch) : nullptr, step.scratch_bytes};
    if (step.layer) {
      convolve(std::get<graph::ConvStep>(schedule_.steps[at]), *step.layer, buffers, scratch, host, context);
    } else if (step.pass) {
      step.pass->run(buffers, aligned_start(scratch, scratch.bytes, "workspace"), context);
    } else {
      run_sweep(std::get<graph::Sweep>(schedule_.steps[at]), step, buffers,
                static_cast<char*>(aligned_start(scratch, scratch.bytes, "workspace")), context);
    }
    for (const int block : turn.returned) host.give_back(block);
  }
}

}  // namespace tilefold

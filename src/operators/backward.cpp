// The public BackwardPlan. Its steps run one after another, so their workspaces share memory:
//
//   [ dz ][ the output slope's | packed weights, the input gradient's | activated x, the weight gradient's ]
#include "tilefold/backward.hpp"

#include <algorithm>

#include "core/integer.hpp"
#include "dispatch/addresses.hpp"
#include "dispatch/backends.hpp"
#include "dispatch/memory.hpp"
#include "dispatch/tuning.hpp"

namespace tilefold {
namespace {

// The tensors that a pass touches, inputs first. The others are left out.
enum Role { kX, kW, kDy, kSaved, kDx, kDw, kDbias, kDresidual, kRoles };
using Views = std::array<std::optional<ConstTensorView>, kRoles>;

Views touched(const BackwardSteps& steps, const BackwardTensors& t) {
  Views views{std::nullopt, std::nullopt, t.dy, std::nullopt, t.dx, t.dw, t.dbias, t.dresidual};
  if (steps.weight_gradient || steps.input_slope) views[kX] = t.x;
  if (steps.input_gradient) views[kW] = t.w;
  if (steps.output_slope && steps.output_slope->activation.kind != ActivationKind::none)
    views[kSaved] = steps.output_slope->saved_is_output ? t.y : t.preactivation;
  return views;
}

size_t padded(size_t bytes) { return round_up(static_cast<int64_t>(bytes), kBufferAlignment); }

std::unique_ptr<const SlopeKernel> plan_slope(const std::optional<Slope>& slope, const Target& target) {
  return slope ? plan_slope_on_device(*slope, target) : nullptr;
}

size_t workspace_of(const std::unique_ptr<const SlopeKernel>& kernel) {
  return kernel ? kernel->needs().workspace_bytes : 0;
}

void run_once(Operator op, const BackwardTensors& tensors, const ConvOptions& options, const Context& context) {
  const BackwardPlan plan(op, tensors, options, context);
  const Memory workspace = Memory::scratch(tensors.w.device, plan.workspace_bytes(), context);
  plan.run(tensors, workspace.buffer(), context);
}

}  // namespace

struct BackwardPlan::State {
  BackwardSteps steps;
  std::vector<Expected> expected{};  // by Role
  std::unique_ptr<const SlopeKernel> output_slope{}, input_slope{}, activated_input{};
  std::shared_ptr<const Candidate> dx{};
  std::shared_ptr<const WeightGradientCandidate> dw{};
  std::optional<AlgorithmInfo> dx_info{}, dw_info{};
  size_t workspace_bytes = 0;

  void check(const Views& views, Buffer workspace) const {
    for (int role = 0; role < kRoles; ++role) {
      expected[role].check(pointer_to(views[role]));
      check_apart(workspace, workspace_bytes, "workspace", pointer_to(views[role]), expected[role].name);
    }
    for (int written = kDx; written < kRoles; ++written) {
      for (int other = 0; other < written && views[written]; ++other) {
        if (!views[other] || !may_overlap(*views[written], *views[other])) continue;
        const bool may_be_same = written == kDresidual && other == kDy;
        require(may_be_same && same_elements(*views[written], *views[other]), expected[written].name, " at address ",
                views[written]->data, " must not overlap ", expected[other].name, ", at ", views[other]->data,
                may_be_same ? ", unless they are the same view" : "");
      }
    }
  }
};

BackwardPlan::BackwardPlan(Operator op, const BackwardTensors& tensors, const ConvOptions& options,
                           const Context& context) {
  State state{make_backward_steps(op, tensors, options)};
  const BackwardSteps& steps = state.steps;
  const Device device = steps.device;
  const Target target = backward_target(device, options, context);
  const bool pins_dw = pins_weight_gradient(options.algorithm);
  if (pins_dw) {
    find_algorithm(algorithms_for<WeightGradientKernel>(device.kind), options.algorithm, device);
  } else if (!options.algorithm.empty()) {
    find_algorithm(algorithms_for(device.kind), options.algorithm, device);
  }

  const Views views = touched(steps, tensors);
  const std::array<const char*, kRoles> names{"x",  "w",  "dy",    tensors.preactivation ? "preactivation" : "y",
                                              "dx", "dw", "dbias", "dresidual"};
  for (int role = 0; role < kRoles; ++role) state.expected.emplace_back(views[role], names[role]);

  state.output_slope = plan_slope(steps.output_slope, target);
  state.input_slope = plan_slope(steps.input_slope, target);
  state.activated_input = plan_slope(steps.activated_input, target);
  size_t shared = std::max(workspace_of(state.output_slope), workspace_of(state.input_slope));
  if (steps.input_gradient) {
    const Request request{*steps.input_gradient, target, pins_dw ? "" : options.algorithm, options.workspace_limit};
    state.dx = choice_for(request);
    state.dx_info = state.dx->info;
    shared = std::max(shared, padded(state.dx->info.packed_bytes) + state.dx->info.workspace_bytes);
  }
  if (steps.weight_gradient) {
    const Request request{*steps.weight_gradient, target, pins_dw ? options.algorithm : "", options.workspace_limit};
    state.dw = choice_for<WeightGradientKernel>(request);
    state.dw_info = state.dw->info;
    const size_t scratch = std::max(state.dw->info.workspace_bytes, workspace_of(state.activated_input));
    shared = std::max(shared, padded(steps.activated_bytes) + scratch);
  }
  const size_t bytes = padded(steps.dz_bytes) + shared;
  state.workspace_bytes = bytes == 0 ? 0 : bytes + kBufferAlignment - 1;
  state_ = std::make_shared<const State>(std::move(state));
}

const std::optional<AlgorithmInfo>& BackwardPlan::input_gradient() const { return state_->dx_info; }
const std::optional<AlgorithmInfo>& BackwardPlan::weight_gradient() const { return state_->dw_info; }
size_t BackwardPlan::workspace_bytes() const { return state_->workspace_bytes; }

void BackwardPlan::compile() const {
  for (const auto* slope : {state_->output_slope.get(), state_->input_slope.get(), state_->activated_input.get()}) {
    if (slope != nullptr) slope->compile();
  }
  if (state_->dx) state_->dx->kernel->compile();
  if (state_->dw) state_->dw->kernel->compile();
}

void BackwardPlan::run(const BackwardTensors& t, Buffer workspace, const Context& given) const {
  const State& state = *state_;
  const BackwardSteps& steps = state.steps;
  const Views views = touched(steps, t);
  auto* start = static_cast<char*>(aligned_start(workspace, state.workspace_bytes, "workspace"));
  state.check(views, workspace);
  const Context context = complete(given, steps.device);
  const bool empty = t.dy.elements() == 0;

  char* shared = start + padded(steps.dz_bytes);
  void* scaled = t.dresidual ? t.dresidual->data : start;
  if (state.output_slope && (!empty || t.dbias)) {
    const void* saved = views[kSaved] ? views[kSaved]->data : nullptr;
    state.output_slope->run({t.dy.data, saved, scaled, t.dbias ? t.dbias->data : nullptr, shared, context});
  }
  const void* dz = steps.uses_dz ? scaled : t.dy.data;

  if (t.dx && !empty) {
    state.dx->kernel->pack_and_run(
        {t.w.data, nullptr, shared, context},
        {dz, shared, nullptr, t.dx->data, shared + padded(state.dx->info.packed_bytes), context});
    if (state.input_slope) state.input_slope->run({t.dx->data, t.x.data, t.dx->data, nullptr, shared, context});
  }
  if (!t.dw) return;
  char* scratch = shared + padded(steps.activated_bytes);
  if (state.activated_input && !empty)
    state.activated_input->run({t.x.data, t.x.data, shared, nullptr, scratch, context});
  const void* x = state.activated_input ? shared : t.x.data;
  state.dw->kernel->run({steps.transposed ? dz : x, steps.transposed ? x : dz, t.dw->data, scratch, context});
}

void conv_backward(const BackwardTensors& tensors, const ConvOptions& options, const Context& context) {
  run_once(Operator::conv, tensors, options, context);
}

void conv_transpose_backward(const BackwardTensors& tensors, const ConvOptions& options, const Context& context) {
  run_once(Operator::conv_transpose, tensors, options, context);
}

}  // namespace tilefold

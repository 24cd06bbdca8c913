// The public Plan: a chosen kernel, the steps around it, and what it expects of a caller's tensors.
#include "tilefold/plan.hpp"

#include "core/quantization.hpp"
#include "core/views.hpp"
#include "dispatch/addresses.hpp"
#include "dispatch/backends.hpp"
#include "dispatch/blocked.hpp"
#include "dispatch/sums.hpp"
#include "dispatch/tuning.hpp"
#include "dispatch/upsampling.hpp"
#include "operators/plan_steps.hpp"

namespace tilefold {
namespace {

std::unique_ptr<const BlockedSteps> blocked_steps(const Problem& problem, const ConvTensors& tensors,
                                                  const ConvOptions& options, const AlgorithmInfo& info) {
  if (options.layout == BlockedLayout::none && options.weight_layout == BlockedLayout::none) return nullptr;
  return std::make_unique<const BlockedSteps>(problem, tensors, options, info);
}

std::unique_ptr<const UpsamplingSteps> upsampling_steps(const ConvTensors& tensors, const ConvOptions& options,
                                                        const AlgorithmInfo& info) {
  return upsamples(options) ? std::make_unique<const UpsamplingSteps>(tensors, options, info) : nullptr;
}

// Blocked steps add to the info only for blocked weights, which no layer that upsamples has.
const AlgorithmInfo& whole_info(const AlgorithmInfo& info, const BlockedSteps* blocked,
                                const UpsamplingSteps* upsampling) {
  return upsampling != nullptr ? upsampling->info() : blocked != nullptr ? blocked->info() : info;
}

}  // namespace

struct Plan::State {
  std::shared_ptr<const Candidate> choice;
  Device device;
  Expected x, w, y, bias, residual, w_scale, w_zero_point;
  Quantized quant;
  std::shared_ptr<const BlockedSteps> blocked;  // null if nothing is
  std::shared_ptr<const UpsamplingSteps> upsampling;

  [[nodiscard]] const AlgorithmInfo& info() const { return whole_info(choice->info, blocked.get(), upsampling.get()); }
  PackArgs prepare_pack(const ConvTensors& tensors, Buffer packed, void* fingerprint, const Context& context) const;
  [[nodiscard]] RunArgs check_run(const ConvTensors& tensors, Buffer packed, Buffer workspace, const Context& context,
                                  const TailSlots* tail) const;
  // Packs too, if given the weights.
  void run(RunArgs args, const PackArgs* weights, const Context& context) const;
};

Plan::Plan(Operator op, const ConvTensors& tensors, const ConvOptions& options, const Context& context) {
  const Request request = make_request(op, tensors, options, context);
  const Device device = request.problem.device;
  const auto choice = choice_for(request);
  state_ = std::make_shared<const State>(State{choice,
                                               device,
                                               {tensors.x, "x"},
                                               {tensors.w, "w"},
                                               {tensors.y, "the output"},
                                               {tensors.bias, "bias"},
                                               {tensors.residual, "residual"},
                                               {tensors.w_scale, "w_scale"},
                                               {tensors.w_zero_point, "w_zero_point"},
                                               request.problem.quant,
                                               blocked_steps(request.problem, tensors, options, choice->info),
                                               upsampling_steps(tensors, options, choice->info)});
}

const AlgorithmInfo& Plan::info() const { return state_->info(); }

void Plan::compile() const {
  state_->choice->kernel->compile();
  if (state_->blocked) state_->blocked->compile();
  if (state_->upsampling) state_->upsampling->compile();
}

void Plan::pack(const ConvTensors& tensors, Buffer packed, const Context& context) const {
  PlanSteps::pack(*this, tensors, packed, nullptr, context);
}

PackArgs Plan::State::prepare_pack(const ConvTensors& tensors, Buffer packed, void* fingerprint,
                                   const Context& context) const {
  const auto check = [&](const Expected& expected, const ConstTensorView* tensor) {
    expected.check(tensor);
    check_apart(packed, info().packed_bytes, "packed", tensor, expected.name);
  };
  void* start = aligned_start(packed, info().packed_bytes, "packed");
  check(w, &tensors.w);
  check(bias, pointer_to(tensors.bias));
  check(w_scale, pointer_to(tensors.w_scale));
  check(w_zero_point, pointer_to(tensors.w_zero_point));
  if (tensors.w_scale && is_8_bit(tensors.w.dtype) && device.kind == DeviceKind::cpu)
    check_weight_scales(*tensors.w_scale, quant.x_scale, quant.y_scale);
  if (is_8_bit(tensors.w.dtype)) check_sums(quant, tensors, context);
  PackArgs args = pack_args(tensors, start, complete(context, device));
  args.fingerprint = fingerprint;
  if (blocked) args.w = blocked->unblock(args.w, start, context);
  if (upsampling) args.w = upsampling->sum_taps(args.w, start, fingerprint, args.context);
  return args;
}

RunArgs Plan::State::check_run(const ConvTensors& tensors, Buffer packed, Buffer workspace, const Context& context,
                               const TailSlots* tail) const {
  const ConstTensorView y = tensors.y;
  const ConstTensorView* residual = pointer_to(tensors.residual);
  x.check(&tensors.x);
  this->y.check(&y);
  this->residual.check(residual);
  require(!may_overlap(y, tensors.x), "the output at address ", y.data, " must not overlap x, at ", tensors.x.data);
  require(residual == nullptr || same_elements(y, *residual) || !may_overlap(y, *residual), "the output at address ",
          y.data, " overlaps residual, but must be either the same view or apart from it");
  RunArgs args{tensors.x.data,
               aligned_start(packed, info().packed_bytes, "packed"),
               residual != nullptr ? residual->data : nullptr,
               tensors.y.data,
               aligned_start(workspace, info().workspace_bytes, "workspace"),
               complete(context, device),
               tail};
  check_apart(packed, info().packed_bytes, "packed", &y, "the output");
  check_apart(workspace, info().workspace_bytes, "workspace", &y, "the output");
  check_apart(workspace, info().workspace_bytes, "workspace", &tensors.x, "x");
  check_apart(workspace, info().workspace_bytes, "workspace", residual, "residual");
  check_apart(workspace, info().workspace_bytes, "workspace", packed.data,
              {0, static_cast<int64_t>(info().packed_bytes)}, "packed");
  return args;
}

void Plan::State::run(RunArgs args, const PackArgs* weights, const Context& context) const {
  if (upsampling) args.x = upsampling->repeat(args.x, args.workspace, args.context);
  weights != nullptr ? choice->kernel->pack_and_run(*weights, args) : choice->kernel->run(args);
  if (blocked) blocked->clear_padding(args.y, context);
}

void Plan::run(const ConvTensors& tensors, Buffer packed, Buffer workspace, const Context& context) const {
  PlanSteps::run(*this, tensors, packed, workspace, context, nullptr);
}

void PlanSteps::pack(const Plan& plan, const ConvTensors& tensors, Buffer packed, void* fingerprint,
                     const Context& context) {
  plan.state_->choice->kernel->pack(plan.state_->prepare_pack(tensors, packed, fingerprint, context));
}

void PlanSteps::run(const Plan& plan, const ConvTensors& tensors, Buffer packed, Buffer workspace,
                    const Context& context, const TailSlots* tail) {
  const RunArgs args = plan.state_->check_run(tensors, packed, workspace, context, tail);
  if (tensors.y.elements() > 0) plan.state_->run(args, nullptr, context);
}

void PlanSteps::run_once(const Plan& plan, const ConvTensors& tensors, Buffer packed, Buffer workspace,
                         const Context& context, const TailSlots* tail) {
  const Plan::State& state = *plan.state_;
  const auto under_y = [&](const std::optional<ConstTensorView>& tensor) {
    return tensor && may_overlap(tensors.y, *tensor);
  };
  if (tensors.y.elements() == 0 || under_y(tensors.w) || under_y(tensors.bias) || under_y(tensors.w_scale)) {
    plan.pack(tensors, packed, context);
    return run(plan, tensors, packed, workspace, context, tail);
  }
  const PackArgs weights = state.prepare_pack(tensors, packed, nullptr, context);
  state.run(state.check_run(tensors, packed, workspace, context, tail), &weights, context);
}

std::optional<Plan> PlanSteps::by_code_of(std::span<const Plan> known, Plan plan, Operator op,
                                          const ConvTensors& tensors, const ConvOptions& options) {
  // Estimates are no better than this.
  constexpr double kNearly = 1.12;
  Plan::State state = *plan.state_;
  const std::shared_ptr<const Candidate> own = std::move(state.choice);
  const Request request = make_request(op, tensors, options, {});
  double most_seconds = kNearly * own->info.estimated_seconds;
  for (const Plan& other : known) {
    const auto offer = [&](const Problem&, const Target&) {
      std::unique_ptr<const Kernel> kernel = own->kernel->by_code_of(*other.state_->choice->kernel);
      return kernel ? Offer(std::move(kernel)) : decline("needs other code");
    };
    Candidate found = ask(Algorithm{own->info.name, offer}, request);
    if (!found.kernel || found.info.estimated_seconds >= most_seconds) continue;
    most_seconds = found.info.estimated_seconds;
    state.choice = std::make_shared<const Candidate>(std::move(found));
  }
  if (!state.choice) return std::nullopt;
  state.blocked = blocked_steps(request.problem, tensors, options, state.choice->info);
  state.upsampling = upsampling_steps(tensors, options, state.choice->info);
  plan.state_ = std::make_shared<const Plan::State>(std::move(state));
  return plan;
}

std::optional<Plan> PlanSteps::with_x_in_fp8(Plan plan, Operator op, const ConvTensors& tensors,
                                             const ConvOptions& options) {
  Request request = make_request(op, tensors, options, {});
  if (request.pinned.empty()) request.pinned = kFp8Algorithm;
  if (algorithm_of(request.pinned) != kFp8Algorithm) return std::nullopt;
  request.problem.x_in_fp8 = true;
  Plan::State state = *plan.state_;
  try {
    state.choice = choice_for(request);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::unsupported) return std::nullopt;
    throw;
  }
  plan.state_ = std::make_shared<const Plan::State>(std::move(state));
  return plan;
}

std::optional<Plan> PlanSteps::with_tail(Plan plan, std::string_view source) {
  Plan::State state = *plan.state_;
  std::unique_ptr<const Kernel> kernel = state.choice->kernel->with_tail(source);
  if (!kernel) return std::nullopt;
  state.choice = std::make_shared<const Candidate>(Candidate{state.choice->info, std::move(kernel)});
  plan.state_ = std::make_shared<const Plan::State>(std::move(state));
  return plan;
}

std::vector<AlgorithmInfo> explain(Operator op, const ConvTensors& tensors, const ConvOptions& options,
                                   const Context& context) {
  const Request request = make_request(op, tensors, options, context);
  std::vector<AlgorithmInfo> answers;
  for (const Algorithm& algorithm : algorithms_for(request.problem.device.kind)) {
    const AlgorithmInfo info = ask(algorithm, request).info;
    const auto blocked = blocked_steps(request.problem, tensors, options, info);
    answers.push_back(whole_info(info, blocked.get(), upsampling_steps(tensors, options, info).get()));
  }
  return answers;
}

}  // namespace tilefold

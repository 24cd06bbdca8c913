#include "measure/testbed.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <thread>

#include "core/integer.hpp"
#include "core/quantization.hpp"
#include "core/upsampling.hpp"
#include "core/views.hpp"
#include "measure/measuring.hpp"
#include "operators/backends.hpp"

namespace tilefold {

using namespace measuring;

std::vector<Plan> usable_plans(const Workload& workload, const Context& context) {
  ConvOptions options = workload.options;
  options.algorithm.clear();
  const Request request = make_request(workload.op, workload.tensors, options, context);
  std::vector<Plan> plans;
  for (const Algorithm& algorithm : algorithms_for(request.problem.device.kind)) {
    if ((algorithm.name == reference::kName && !plans.empty()) || !ask(algorithm, request).kernel) continue;
    options.algorithm = algorithm.name;
    plans.emplace_back(workload.op, workload.tensors, options, context);
  }
  // Throws, with each algorithm's reason.
  if (plans.empty()) plans.emplace_back(workload.op, workload.tensors, options, context);
  return plans;
}

void try_side_by_side(size_t count, const std::function<void(size_t)>& task) {
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < count; i = next++) {
      try {
        task(i);
      } catch (const std::exception&) {
        continue;
      }
    }
  };
  std::vector<std::jthread> helpers;
  for (size_t i = 1; i < std::min<size_t>(std::thread::hardware_concurrency(), count); ++i) {
    helpers.emplace_back(work);
  }
  work();
}

void compile_together(std::span<const Plan> plans) {
  try_side_by_side(plans.size(), [&](size_t i) { plans[i].compile(); });
}

Testbed::Testbed(const Workload& workload, const Context& context)
    : tensors_(workload.tensors),
      problem_(make_problem(workload.op, workload.tensors, workload.options)),
      context_{.executor = context.executor} {
  auto& [x, w, y, bias, residual, w_scale, w_zero_point] = tensors_;
  require(problem_.batch > 0, "x has shape ", x.shape, ", but an empty batch cannot be timed");
  const bool on_gpu = problem_.device.kind == DeviceKind::cuda;
  const int64_t set_bytes = slot_bytes(x) + slot_bytes(y) + (residual ? slot_bytes(*residual) : 0);
  if (on_gpu) sets_ = std::min(ceil_div(kColdBytes, set_bytes), kMostLaunches);
  held_bytes_ = set_bytes * sets_ + slot_bytes(w);
  check_fits(problem_.device, held_bytes_);

  // The weights' scale gives sums of about unit size, in which a missing bias shows.
  const double terms = std::ceil(problem_.flops() / 2 / static_cast<double>(y.elements()));
  const Bytes x_block = randomise(x, x_, sets_, 1, 2), w_block = randomise(w, w_, 1, 2, 2 / std::sqrt(terms));
  const double integer_sum = 1e4 * std::sqrt(terms);
  const double step = (is_8_bit(y.dtype) ? 64.0 : 1.0) / integer_sum * problem_.quant.y_scale / problem_.quant.x_scale;
  const double scale = problem_.quantized() ? step : 1;
  const Bytes bias_block =
      bias ? randomise(*bias, bias_, 1, 3, bias->dtype == DType::int32 ? integer_sum : 1) : Bytes();
  const Bytes scale_block = w_scale ? randomise(*w_scale, w_scale_, 1, 5, scale / 2, scale) : Bytes();
  const Bytes zero_point_block = w_zero_point ? randomise(*w_zero_point, w_zero_point_, 1, 6, 1) : Bytes();
  const Bytes residual_block = residual ? randomise(*residual, residual_, sets_, 4, 1) : Bytes();
  y_ = Memory(problem_.device, slot_bytes(y) * sets_);
  y.data = y_.data();
  samples_ = reference::draw_samples(
      make_defining_problem(workload.op, workload.tensors, workload.options),
      {x_block.data(), w_block.data(), bias_block.data(), residual_block.data(), kPeriod, scale_block.data(),
       zero_point_block.data(), upsampling_scales(workload.options, w.shape.size() - 2)},
      std::clamp(kReferenceMultiplies / static_cast<int64_t>(terms), kFewestSamples,
                 on_gpu ? kMostGpuSamples : kMostSamples));
}

ConvTensors Testbed::tensors_of_set(int64_t set) const {
  ConvTensors tensors = tensors_;
  tensors.x.data = static_cast<char*>(x_.data()) + set * slot_bytes(tensors.x);
  tensors.y.data = static_cast<char*>(y_.data()) + set * slot_bytes(tensors.y);
  if (auto& residual = tensors.residual) {
    residual->data = static_cast<char*>(residual_.data()) + set * slot_bytes(*residual);
  }
  return tensors;
}

reference::Deviation Testbed::deviation() const {
  return reference::compare(samples_, [&](int64_t offset) { return fetch_element(tensors_.y, offset); });
}

Measurement Testbed::measure(const Plan& plan, double budget_seconds) const {
  const Step pack = [&](const ConvTensors& tensors, Buffer packed, Buffer, const Context& context) {
    plan.pack(tensors, packed, context);
  };
  const Step run = [&](const ConvTensors& tensors, Buffer packed, Buffer workspace, const Context& context) {
    plan.run(tensors, packed, workspace, context);
  };
  return measure_steps(plan.info().packed_bytes, plan.info().workspace_bytes, pack, run, budget_seconds);
}

Measurement Testbed::measure(const Kernel& kernel, double budget_seconds) const {
  const Step pack = [&](const ConvTensors& tensors, Buffer packed, Buffer, const Context& context) {
    kernel.pack(pack_args(tensors, packed.data, complete(context, problem_.device)));
  };
  const Step run = [&](const ConvTensors& tensors, Buffer packed, Buffer workspace, const Context& context) {
    kernel.run({tensors.x.data, packed.data, tensors.residual ? tensors.residual->data : nullptr, tensors.y.data,
                workspace.data, complete(context, problem_.device)});
  };
  const Kernel::Needs needs = kernel.needs();
  return measure_steps(needs.packed_bytes, needs.workspace_bytes, pack, run, budget_seconds);
}

Measurement Testbed::measure_steps(size_t packed_bytes, size_t workspace_bytes, const Step& pack_step,
                                   const Step& run_step, double budget_seconds) const {
  const Device device = problem_.device;
  check_fits(device, held_bytes_ + packed_bytes + workspace_bytes);
  const Memory packed = Memory::lasting(device, packed_bytes);
  const Memory workspace =
      device.kind == DeviceKind::cpu ? Memory::scratch(device, workspace_bytes, {}) : Memory(device, workspace_bytes);
  poison(device, packed.buffer());
  poison(device, workspace.buffer());
  poison(device, {y_.data(), static_cast<size_t>(slot_bytes(tensors_.y))});
  const Launch pack = [&](int64_t, const Context& context) { pack_step(tensors_, packed.buffer(), {}, context); };
  const Launch run = [&](int64_t set, const Context& context) {
    run_step(tensors_of_set(set), packed.buffer(), workspace.buffer(), context);
  };
  // On CUDA these go on the default stream, as do the copies before and after them.
  pack(0, context_);
  run(0, context_);
  Measurement result{deviation()};
  result.deviation.require_within(reference::output_precision(problem_));
  if (budget_seconds == 0) return result;

  result.seconds = time_launches(device, run, sets_, context_, budget_seconds);
  result.pack_seconds = time_launches(device, pack, 1, context_, budget_seconds / 20);
  return result;
}

}  // namespace tilefold

#include "measure/gradient_testbed.hpp"

#include <algorithm>
#include <cmath>

#include "core/integer.hpp"
#include "measure/measuring.hpp"
#include "operators/backends.hpp"
#include "reference/gradient.hpp"

namespace tilefold {

using namespace measuring;

WeightGradientTestbed::WeightGradientTestbed(const Workload& workload, const Context& context)
    : x_(workload.tensors.x), y_(workload.tensors.y), w_(nullptr, workload.tensors.w) {
  ConvOptions options = workload.options;
  options.input_activation = options.activation = {};
  options.output_scale = 1;
  const BackwardSteps steps = make_backward_steps(workload.op, {.x = x_, .w = w_, .dy = y_, .dw = w_}, options);
  const Device device = steps.device;
  request_ = {steps.weight_gradient.value(), backward_target(device, options, context), "", options.workspace_limit};
  context_ = complete({.executor = context.executor}, device);
  const Problem& p = request_.problem;
  require(p.batch > 0, "x has shape ", x_.shape, ", but an empty batch cannot be timed");
  if (steps.transposed) std::swap(x_, y_);

  const int64_t set_bytes = slot_bytes(x_) + slot_bytes(y_), terms = p.batch * p.out_pixels();
  if (device.kind == DeviceKind::cuda) sets_ = std::min(ceil_div(kColdBytes, set_bytes), kMostLaunches);
  check_fits(device, set_bytes * sets_ + slot_bytes(w_));
  const Bytes x_block = randomise(x_, x_memory_, sets_, 1, 1), y_block = randomise(y_, y_memory_, sets_, 2, 1);
  w_memory_ = Memory(device, slot_bytes(w_));
  w_.data = w_memory_.data();

  // Each sample is a sum over every pixel, so there are few of them.
  constexpr int64_t kFewest = 16;
  const Dims shape{p.groups, p.out_channels, p.in_channels, p.axes[0].kernel, p.axes[1].kernel, p.axes[2].kernel};
  const auto indices =
      reference::sample_indices(shape, std::clamp(kReferenceMultiplies / terms, kFewest, kFewestSamples));
  samples_.resize(indices.size());
  try_side_by_side(indices.size(), [&](size_t i) {
    const Dims& at = indices[i];
    const Index3 tap{at[3], at[4], at[5]};
    samples_[i] = {p.w.offset(at[0], at[1], at[2], tap),
                   reference::weight_gradient_at(p, x_block.data(), y_block.data(), kPeriod, at[0], at[1], at[2], tap)};
  });
}

Measurement WeightGradientTestbed::measure(const WeightGradientKernel& kernel, double budget_seconds) const {
  const Device device = request_.problem.device;
  const Memory workspace(device, kernel.needs().workspace_bytes);
  poison(device, workspace.buffer());
  poison(device, w_memory_.buffer());
  const Launch run = [&](int64_t set, const Context& context) {
    kernel.run({static_cast<const char*>(x_.data) + set * slot_bytes(x_),
                static_cast<const char*>(y_.data) + set * slot_bytes(y_), w_.data, workspace.data(), context});
  };
  run(0, context_);
  Measurement result{reference::compare(samples_, [&](int64_t offset) { return fetch_element(w_, offset); })};
  result.deviation.require_within(request_.problem.precision);
  result.seconds = time_launches(device, run, sets_, context_, budget_seconds);
  return result;
}

}  // namespace tilefold

// From a device to the kernels of its backward pass.
#pragma once

#include "plan/backward.hpp"

namespace tilefold {

WeightGradientList weight_gradient_algorithms_for(DeviceKind kind);

std::unique_ptr<const SlopeKernel> plan_slope_on_device(const Slope& slope, const Target& target);

/// What the device is like, for a step that packs its weights on every call.
Target backward_target(Device device, const ConvOptions& options, const Context& context);

}  // namespace tilefold

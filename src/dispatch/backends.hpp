// From a device to its back end.
#pragma once

#include "plan/backward.hpp"
#include "plan/carafe.hpp"
#include "plan/choice.hpp"
#include "plan/norm.hpp"

namespace tilefold {

/// The algorithms of the pass whose kernels are K.
template <class K = Kernel>
AlgorithmsOf<K> algorithms_for(DeviceKind kind);
template <>
AlgorithmList algorithms_for<Kernel>(DeviceKind kind);
template <>
WeightGradientList algorithms_for<WeightGradientKernel>(DeviceKind kind);
template <>
AlgorithmsOf<CarafeKernel> algorithms_for<CarafeKernel>(DeviceKind kind);
template <>
AlgorithmsOf<NormKernel> algorithms_for<NormKernel>(DeviceKind kind);

std::unique_ptr<const SlopeKernel> plan_slope_on_device(const Slope& slope, const Target& target);

/// The model of the GPU, or that of the CPU with the instruction set in use.
std::string device_name(Device device);

/// What the device is like.
Target target_for(Device device, const Context& context = {});
/// Throws if the device has no products of this precision.
void check_precision(Precision precision, Device device);
/// What it is like for a backward pass, whose input gradient packs its weights on every call.
Target backward_target(Device device, const ConvOptions& options, const Context& context);

/// Validates the call, and finds out what its device is like.
Request make_request(Operator op, const ConvTensors& tensors, const ConvOptions& options, const Context& context);

/// An executor's limit. It keeps a count of elements times a count of jobs within 64 bits.
constexpr int kMostConcurrency = 1 << 16;

/// The context as kernels expect it: on the CPU, with an executor.
Context complete(const Context& context, Device device);

}  // namespace tilefold

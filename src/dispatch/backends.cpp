#include "dispatch/backends.hpp"

#include <vector>

#include "core/process.hpp"
#include "cpu/backend.hpp"
#include "cpu/carafe/carafe.hpp"
#include "cpu/gradient/backend.hpp"
#include "cuda/backend.hpp"
#include "cuda/carafe/carafe.hpp"
#include "cuda/gradient/backend.hpp"
#include "cuda/norm/norm.hpp"
#include "cuda/runtime/chip.hpp"
#include "cuda/runtime/device.hpp"
#include "reference/carafe.hpp"
#include "reference/norm.hpp"

namespace tilefold {

template <>
AlgorithmList algorithms_for<Kernel>(DeviceKind kind) {
  return kind == DeviceKind::cuda ? cuda::algorithms() : cpu::algorithms();
}

template <>
WeightGradientList algorithms_for<WeightGradientKernel>(DeviceKind kind) {
  return kind == DeviceKind::cuda ? cuda::weight_gradient_algorithms() : cpu::weight_gradient_algorithms();
}

template <>
AlgorithmsOf<CarafeKernel> algorithms_for<CarafeKernel>(DeviceKind kind) {
  if (kind == DeviceKind::cuda) return cuda::carafe_algorithms();
  static const auto& list = *new std::vector{cpu::carafe_algorithm(cpu::active_isa()), reference::carafe_algorithm()};
  return list;
}

template <>
AlgorithmsOf<NormKernel> algorithms_for<NormKernel>(DeviceKind kind) {
  if (kind == DeviceKind::cuda) return cuda::norm_algorithms();
  static const auto& only = *new NormAlgorithm(reference::norm_algorithm());
  return {&only, 1};
}

std::unique_ptr<const SlopeKernel> plan_slope_on_device(const Slope& slope, const Target& target) {
  return slope.device.kind == DeviceKind::cuda ? cuda::plan_slope(slope, target) : cpu::plan_slope(slope, target);
}

std::string device_name(Device device) {
  if (device.kind == DeviceKind::cuda) return cuda::device_info(device.index).name;
  static const std::string& name = *new std::string(cat(processor_name(), " (", cpu::isa_name(), ")"));
  return name;
}

Target target_for(Device device, const Context& context) {
  if (device.kind == DeviceKind::cuda) return cuda::device_info(device.index).target;
  return {.workers = complete(context, device).executor->concurrency()};
}

void check_precision(Precision precision, Device device) {
  if (precision != Precision::fp8) return;
  if (device.kind == DeviceKind::cuda && cuda::has_tensor_cores(cuda::device_info(device.index).target, cuda::kFloat8))
    return;
  fail(ErrorCode::unsupported, "precision is fp8, but ", device, " (", device_name(device),
       ") has no fp8 products: they need an NVIDIA GPU of sm_89 or later");
}

Target backward_target(Device device, const ConvOptions& options, const Context& context) {
  check_precision(options.precision, device);
  Target target = target_for(device, context);
  if (device.kind == DeviceKind::cuda) return target;
  target.buffers = options.buffers;
  target.packs_every_call = true;
  return target;
}

Request make_request(Operator op, const ConvTensors& tensors, const ConvOptions& options, const Context& context) {
  Request request{make_problem(op, tensors, options), {}, options.algorithm, options.workspace_limit};
  check_precision(options.precision, request.problem.device);
  request.target = target_for(request.problem.device, context);
  if (request.problem.device.kind == DeviceKind::cuda) return request;
  request.target.buffers = options.buffers;
  request.target.packs_every_call = options.packs_every_call;
  return request;
}

Context complete(const Context& context, Device device) {
  if (device.kind == DeviceKind::cuda) return context;
  if (context.executor == nullptr) return {.executor = &cpu::default_executor()};
  const int threads = context.executor->concurrency();
  require(threads >= 1 && threads <= kMostConcurrency, "the executor's concurrency is ", threads,
          ", but must be from 1 to ", kMostConcurrency);
  return context;
}

}  // namespace tilefold

#include "operators/backends.hpp"

#include "core/process.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "cuda/runtime/device.hpp"

namespace tilefold {

AlgorithmList algorithms_for(DeviceKind kind) {
  return kind == DeviceKind::cuda ? cuda::algorithms() : cpu::algorithms();
}

std::string device_name(Device device) {
  if (device.kind == DeviceKind::cuda) return cuda::device_info(device.index).name;
  static const std::string& name = *new std::string(cat(processor_name(), " (", cpu::isa_name(), ")"));
  return name;
}

Request make_request(Operator op, const ConvTensors& tensors, const ConvOptions& options, const Context& context) {
  Request request{make_problem(op, tensors, options), {}, options.algorithm, options.workspace_limit};
  const Device device = request.problem.device;
  if (device.kind == DeviceKind::cuda) {
    request.target = cuda::device_info(device.index).target;
  } else {
    request.target.workers = complete(context, device).executor->concurrency();
    request.target.buffers = options.buffers;
    request.target.packs_every_call = options.packs_every_call;
  }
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

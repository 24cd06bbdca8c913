#include "operators/carafe.hpp"

#include "core/views.hpp"
#include "cpu/backend.hpp"
#include "cpu/carafe/carafe.hpp"
#include "cpu/runtime/machine.hpp"
#include "cuda/carafe/carafe.hpp"
#include "cuda/runtime/device.hpp"
#include "operators/backends.hpp"
#include "operators/memory.hpp"
#include "reference/carafe.hpp"

namespace tilefold {
namespace {

struct Named {
  const ConstTensorView& tensor;
  const char* name;
};

void check_output(const Named& output, std::initializer_list<Named> others) {
  check_address(output.tensor, output.name);
  check_distinct(output.tensor, output.name);
  for (const Named& other : others) {
    check_address(other.tensor, other.name);
    require(!may_overlap(output.tensor, other.tensor), output.name, " at address ", output.tensor.data,
            " must not overlap ", other.name);
  }
}

// A pass that is past everything that could refuse it, so that a call with two passes writes both or neither.
class ReadyPass {
 public:
  ReadyPass(const CarafeProblem& problem, const CarafeTensors& tensors, const CarafeOptions& options,
            const Context& context)
      : data_(addresses_of(tensors)),
        context_(complete(context, problem.device)),
        kernel_(choose_carafe(problem, options.algorithm, context_).kernel),
        empty_(problem.batch == 0) {
    if (empty_) return;
    kernel_->compile();
    workspace_ = Memory::scratch(problem.device, kernel_->workspace_bytes(), context_);
  }

  void run() const {
    if (!empty_) kernel_->run(data_, workspace_.data(), context_);
  }

 private:
  CarafeData data_;
  Context context_;
  std::unique_ptr<const CarafeKernel> kernel_;
  bool empty_;
  Memory workspace_;
};

}  // namespace

std::span<const CarafeAlgorithm> carafe_algorithms(DeviceKind kind) {
  if (kind == DeviceKind::cuda) return cuda::carafe_algorithms();
  static const auto& list =
      *new std::vector{cpu::carafe_algorithm(cpu::capped_isa(cpu::isa_name())), reference::carafe_algorithm()};
  return list;
}

Target carafe_target(Device device, const Context& context) {
  if (device.kind == DeviceKind::cuda) return cuda::device_info(device.index).target;
  return {.workers = complete(context, device).executor->concurrency()};
}

CarafeChoice choose_carafe(const CarafeProblem& problem, const std::string& pinned, const Context& context) {
  const Target target = carafe_target(problem.device, context);
  std::string names;
  for (const CarafeAlgorithm& algorithm : carafe_algorithms(problem.device.kind)) {
    names.append(names.empty() ? "" : ", ").append(algorithm.name);
    if (!pinned.empty() && algorithm.name != pinned) continue;
    CarafeOffer offer = algorithm.plan(problem, target);
    if (offer.index() == 0) return {algorithm.name, std::move(std::get<0>(offer))};
    if (!pinned.empty()) fail(ErrorCode::unsupported, pinned, " cannot run this call: ", std::get<1>(offer));
  }
  fail(ErrorCode::invalid_argument, "algorithm is \"", pinned, "\", but CARAFE on ", problem.device, " has ", names);
}

CarafeData addresses_of(const CarafeTensors& t) {
  return {const_cast<void*>(t.x.data), const_cast<void*>(t.mask.data), const_cast<void*>(t.y.data),
          const_cast<void*>(t.dmask.data)};
}

void carafe(const ConstTensorView& x, const ConstTensorView& mask, const TensorView& y, const CarafeOptions& options,
            const Context& context) {
  const CarafeTensors tensors{x, mask, y};
  const CarafeProblem problem = make_carafe_problem(CarafePass::forward, tensors, options);
  check_output({tensors.y, "the output"}, {{x, "x"}, {mask, "mask"}});
  ReadyPass(problem, tensors, options, context).run();
}

void carafe_backward(const ConstTensorView& x, const ConstTensorView& mask, const ConstTensorView& dy,
                     const std::optional<TensorView>& dx, const std::optional<TensorView>& dmask,
                     const CarafeOptions& options, const Context& context) {
  make_carafe_problem(CarafePass::input_gradient, {x, mask, dy}, options);
  std::optional<ReadyPass> for_x, for_mask;
  if (dx) {
    require(dx->shape == x.shape, "dx has shape ", dx->shape, ", but must have the shape of x, ", x.shape);
    require(dx->device == x.device, "dx is on ", dx->device, ", but x is on ", x.device);
    if (dx->dtype != x.dtype) fail(ErrorCode::invalid_type, "dx is ", dx->dtype, ", but x is ", x.dtype);
    check_desc(*dx, "dx");
    const CarafeTensors tensors{*dx, mask, dy};
    check_output({tensors.x, "dx"}, {{x, "x"}, {mask, "mask"}, {dy, "dy"}});
    for_x.emplace(make_carafe_problem(CarafePass::input_gradient, tensors, options), tensors, options, context);
  }
  if (dmask) {
    const CarafeTensors tensors{x, mask, dy, *dmask};
    const CarafeProblem problem = make_carafe_problem(CarafePass::mask_gradient, tensors, options);
    check_output({tensors.dmask, "dmask"}, {{x, "x"}, {mask, "mask"}, {dy, "dy"}});
    if (dx) check_output({tensors.dmask, "dmask"}, {{*dx, "dx"}});
    for_mask.emplace(problem, tensors, options, context);
  }
  if (for_x) for_x->run();
  if (for_mask) for_mask->run();
}

}  // namespace tilefold

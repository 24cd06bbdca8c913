// The public CARAFE and its gradients.
#include "tilefold/carafe.hpp"

#include "core/views.hpp"
#include "dispatch/memory.hpp"
#include "dispatch/tuning.hpp"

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
        choice_(choice_for<CarafeKernel>({problem, target_for(problem.device, context_), options.algorithm})),
        empty_(problem.batch == 0) {
    if (empty_) return;
    choice_->kernel->compile();
    workspace_ = Memory::scratch(problem.device, choice_->info.workspace_bytes, context_);
  }

  void run() const {
    if (!empty_) choice_->kernel->run({data_, workspace_.data(), context_});
  }

 private:
  CarafeData data_;
  Context context_;
  std::shared_ptr<const CandidateOf<CarafeKernel>> choice_;
  bool empty_;
  Memory workspace_;
};

}  // namespace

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

#include "measure/carafe_testbed.hpp"

#include "core/integer.hpp"
#include "measure/measuring.hpp"
#include "operators/backends.hpp"
#include "reference/carafe.hpp"

namespace tilefold {
namespace {

using namespace measuring;

std::vector<ConstTensorView*> used_by(CarafePass pass, CarafeTensors& t) {
  if (pass == CarafePass::mask_gradient) return {&t.x, &t.mask, &t.y, &t.dmask};
  return {&t.x, &t.mask, &t.y};
}

}  // namespace

CarafeTensors describe_carafe(const TensorDesc& x, const CarafeOptions& options, MemoryFormat format) {
  const CarafeProblem p = carafe_geometry(x, options);
  const auto dense = [&](const Dims& shape) { return ConstTensorView(nullptr, {x.dtype, shape, format, x.device}); };
  return {dense(x.shape), dense(carafe_mask_shape(p)), dense(carafe_output_shape(p)), dense(carafe_mask_shape(p))};
}

CarafeTestbed::CarafeTestbed(CarafePass pass, const CarafeTensors& tensors, const CarafeOptions& options)
    : tensors_(tensors), problem_(make_carafe_problem(pass, tensors, options)) {
  require(problem_.batch > 0, "x has shape ", tensors.x.shape, ", but an empty batch cannot be timed");
  const std::vector<ConstTensorView*> used = used_by(pass, tensors_);
  int64_t set_bytes = 0;
  for (const ConstTensorView* tensor : used) set_bytes += slot_bytes(*tensor);
  if (problem_.device.kind == DeviceKind::cuda) sets_ = std::min(ceil_div(kColdBytes, set_bytes), kMostLaunches);
  check_fits(problem_.device, set_bytes * sets_);
  std::array<Bytes, 4> blocks;
  for (size_t i = 0; i < used.size(); ++i) blocks[i] = randomise(*used[i], memory_[i], sets_, i + 1, 1);
  samples_ = reference::draw_samples(problem_, {blocks[0].data(), blocks[1].data(), blocks[2].data(), nullptr},
                                     kFewestSamples, kPeriod);
}

Measurement CarafeTestbed::measure(const CarafeKernel& kernel, double budget_seconds) const {
  const Device device = problem_.device;
  const ConstTensorView& written = tensors_.written(problem_.pass);
  const Memory workspace(device, kernel.workspace_bytes());
  poison(device, workspace.buffer());
  poison(device, {const_cast<void*>(written.data), static_cast<size_t>(slot_bytes(written))});
  const Launch run = [&](int64_t set, const Context& context) {
    CarafeTensors tensors = tensors_;
    for (ConstTensorView* tensor : used_by(problem_.pass, tensors)) {
      tensor->data = static_cast<const char*>(tensor->data) + set * slot_bytes(*tensor);
    }
    kernel.run(addresses_of(tensors), workspace.data(), complete(context, device));
  };
  run(0, {});
  Measurement result{reference::compare(samples_, [&](int64_t offset) { return fetch_element(written, offset); })};
  result.deviation.require_within(reference::precision_of(problem_));
  if (budget_seconds > 0) result.seconds = time_launches(device, run, sets_, {}, budget_seconds);
  return result;
}

}  // namespace tilefold

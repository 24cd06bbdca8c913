#include "dispatch/upsampling.hpp"

#include "core/integer.hpp"
#include "cpu/conv/tap_sums.hpp"
#include "cuda/conv/tap_sums.hpp"

namespace tilefold {

UpsamplingSteps::UpsamplingSteps(const ConvTensors& tensors, const ConvOptions& options, AlgorithmInfo info)
    : info_(std::move(info)),
      device_(tensors.w.device),
      sums_(tap_sums_of(make_defining_problem(Operator::conv, tensors, options),
                        upsampling_scales(options, tensors.w.shape.size() - 2))),
      summed_offset_(round_up(static_cast<int64_t>(info_.packed_bytes), kBufferAlignment)) {
  info_.packed_bytes = summed_offset_ + sums_.elements() * element_bytes(sums_.given.dtype) + kBufferAlignment - 1;
}

void UpsamplingSteps::compile() const {
  if (device_.kind == DeviceKind::cuda) cuda::compile_tap_sums(sums_.given.dtype, device_.index);
}

const void* UpsamplingSteps::sum_taps(const void* w, void* packed, void* fingerprint, const Context& context) const {
  void* summed = static_cast<char*>(packed) + summed_offset_;
  if (device_.kind == DeviceKind::cuda) {
    cuda::sum_taps(sums_, w, summed, device_.index, context, fingerprint);
  } else {
    cpu::sum_taps(sums_, w, summed, *context.executor);
  }
  return summed;
}

}  // namespace tilefold

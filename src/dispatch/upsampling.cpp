#include "dispatch/upsampling.hpp"

#include "core/integer.hpp"
#include "cpu/conv/tap_sums.hpp"
#include "cuda/conv/tap_sums.hpp"
#include "dispatch/blocked.hpp"

namespace tilefold {

UpsamplingSteps::UpsamplingSteps(const ConvTensors& tensors, const ConvOptions& options, AlgorithmInfo info)
    : info_(std::move(info)), device_(tensors.w.device), planned_x_(tensors.x.data) {
  const Problem defining = make_defining_problem(Operator::conv, tensors, options);
  const Index3 scales = upsampling_scales(options, tensors.w.shape.size() - 2);
  const auto extend = [&](size_t& bytes, int64_t elements, DType dtype) {
    offset_ = round_up(static_cast<int64_t>(bytes), kBufferAlignment);
    bytes = offset_ + elements * element_bytes(dtype) + kBufferAlignment - 1;
  };
  if (can_sum_taps(defining, scales)) {
    sums_ = tap_sums_of(defining, scales);
    extend(info_.packed_bytes, sums_->elements(), sums_->dtype);
    return;
  }
  const Operand &from = defining.x, to = without_upsampling(defining, scales).x;
  const int64_t channels = defining.groups * defining.in_channels, lanes = repeated_lanes(defining);
  layout::Move move(layout::Direction::to_blocked, static_cast<int64_t>(element_bytes(from.dtype)), channels, lanes,
                    from.channel_stride, 1);
  move.add({ceil_div(channels, lanes), from.channel_offset(lanes), lanes, lanes});
  move.add({defining.batch, from.batch_stride, to.batch_stride, 0});
  for (int i = 0; i < kAxes; ++i) {
    move.add({defining.axes[i].in / scales[i], from.stride[i], to.stride[i] * scales[i], 0});
    if (i > 0) move.add({scales[i], 0, to.stride[i], 0});  // a Move has no room for a third such axis
  }
  repeat_ = move;
  z_copies_ = scales[0];
  z_step_ = to.stride[0];
  extend(info_.workspace_bytes, defining.batch * defining.in_pixels() * round_up(channels, lanes), from.dtype);
  info_.packed_format += ":repeated";
}

void UpsamplingSteps::compile() const {
  if (device_.kind != DeviceKind::cuda) return;
  if (sums_) cuda::compile_tap_sums(sums_->given.dtype, device_.index);
  if (repeat_ && repeat_->elements() > 0) compile_move(*repeat_, planned_x_, nullptr, device_);
}

const void* UpsamplingSteps::repeat(const void* x, void* workspace, const Context& context) const {
  if (!repeat_) return x;
  char* copy = static_cast<char*>(workspace) + offset_;
  layout::Moves moves;
  moves.add(*repeat_);
  for (int64_t z = 0; z < z_copies_; ++z)
    run_moves(moves, x, copy + z * z_step_ * repeat_->element_bytes, device_, context);
  return copy;
}

const void* UpsamplingSteps::sum_taps(const void* w, void* packed, void* fingerprint, const Context& context) const {
  if (!sums_) return w;
  void* summed = static_cast<char*>(packed) + offset_;
  if (device_.kind == DeviceKind::cuda) {
    cuda::sum_taps(*sums_, w, summed, device_.index, context, fingerprint);
  } else {
    cpu::sum_taps(*sums_, w, summed, *context.executor);
  }
  return summed;
}

}  // namespace tilefold

#include "dispatch/blocked.hpp"

#include "core/blocked.hpp"
#include "core/integer.hpp"
#include "core/views.hpp"
#include "cpu/backend.hpp"
#include "cuda/layout/move.hpp"
#include "cuda/runtime/module.hpp"
#include "dispatch/backends.hpp"
#include "layout/host_move.hpp"

namespace tilefold {

void run_moves(const layout::Moves& moves, const void* from, void* to, Device device, const Context& context) {
  for (const layout::Move& move : moves) {
    if (device.kind == DeviceKind::cuda) {
      cuda::move_on_device(move, from, to, device.index, context);
    } else {
      layout::move_on_host(move, from, to, *complete(context, device).executor, cpu::active_isa().lanes);
    }
  }
}

void compile_move(const layout::Move& move, const void* from, const void* to, Device device) {
  cuda::Module::of(cuda::move_program(move, from, to, cuda::device_info(device.index).target), device.index);
}

BlockedSteps::BlockedSteps(const Problem& problem, const ConvTensors& tensors, const ConvOptions& options,
                           AlgorithmInfo info)
    : info_(std::move(info)), device_(problem.device), planned_w_(tensors.w.data), planned_y_(tensors.y.data) {
  if (options.layout != BlockedLayout::none)
    clearing_ = layout::clearing_of_padding(tensors.y, options.layout, problem.groups * problem.out_channels);
  if (options.weight_layout == BlockedLayout::none) return;
  const TensorDesc plain = unblocked_weights(tensors.w, options);
  unblocking_ =
      layout::conversion(layout::Direction::to_plain, plain, tensors.w, options.weight_layout, options.groups);
  unblocked_offset_ = round_up(static_cast<int64_t>(info_.packed_bytes), kBufferAlignment);
  info_.packed_bytes = unblocked_offset_ + byte_range(plain).end + kBufferAlignment - 1;
}

void BlockedSteps::compile() const {
  if (device_.kind != DeviceKind::cuda) return;
  for (const layout::Move& move : unblocking_) compile_move(move, planned_w_, nullptr, device_);
  for (const layout::Move& move : clearing_) compile_move(move, nullptr, planned_y_, device_);
}

const void* BlockedSteps::unblock(const void* w, void* packed, const Context& context) const {
  if (unblocking_.begin() == unblocking_.end()) return w;
  void* plain = static_cast<char*>(packed) + unblocked_offset_;
  run_moves(unblocking_, w, plain, device_, context);
  return plain;
}

void BlockedSteps::clear_padding(void* y, const Context& context) const {
  run_moves(clearing_, nullptr, y, device_, context);
}

}  // namespace tilefold

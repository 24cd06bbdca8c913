#include "operators/layout.hpp"

#include "core/blocked.hpp"
#include "core/integer.hpp"
#include "core/views.hpp"
#include "cpu/backend.hpp"
#include "cuda/layout/move.hpp"
#include "cuda/runtime/module.hpp"
#include "layout/host_move.hpp"
#include "operators/backends.hpp"

namespace tilefold {
namespace {

void run_moves(const layout::Moves& moves, const void* from, void* to, Device device, const Context& context) {
  for (const layout::Move& move : moves) {
    if (device.kind == DeviceKind::cuda) {
      cuda::move_on_device(move, from, to, device.index, context);
    } else {
      layout::move_on_host(move, from, to, *complete(context, device).executor, cpu::active_isa().lanes);
    }
  }
}

void convert(layout::Direction direction, const ConstTensorView& from, const TensorView& to, BlockedLayout layout,
             int64_t groups, const Context& context) {
  const bool to_blocked = direction == layout::Direction::to_blocked;
  const TensorDesc &source = from, &target = to;
  const TensorDesc &plain = to_blocked ? source : target, &blocked = to_blocked ? target : source;
  check_desc(plain, "the plain tensor");
  check_blocked(blocked, "the blocked tensor", plain.shape, layout, groups);
  require(to.device == from.device, "the output is on ", to.device, ", but must be on the input's device, ",
          from.device);
  if (to.dtype != from.dtype)
    fail(ErrorCode::invalid_type, "the output is ", to.dtype, ", but must have the input's type, ", from.dtype);
  check_address(from, "the input");
  check_address(to, "the output");
  check_distinct(to, "the output");
  require(!may_overlap(to, from), "the output at address ", to.data, " must not overlap the input, at ", from.data);
  run_moves(layout::conversion(direction, plain, blocked, layout, groups), from.data, to.data, to.device, context);
}

}  // namespace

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
  const auto load = [&](const layout::Move& move, const void* from, const void* to) {
    const cuda::Program program = cuda::move_program(move, from, to, cuda::device_info(device_.index).target);
    cuda::Module::of(program, device_.index);
  };
  for (const layout::Move& move : unblocking_) load(move, planned_w_, nullptr);
  for (const layout::Move& move : clearing_) load(move, nullptr, planned_y_);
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

void to_layout(const ConstTensorView& plain, const TensorView& blocked, BlockedLayout layout, int64_t groups,
               const Context& context) {
  convert(layout::Direction::to_blocked, plain, blocked, layout, groups, context);
}

void from_layout(const ConstTensorView& blocked, const TensorView& plain, BlockedLayout layout, int64_t groups,
                 const Context& context) {
  convert(layout::Direction::to_plain, blocked, plain, layout, groups, context);
}

}  // namespace tilefold

// The public conversions to and from blocked layouts.
#include "core/blocked.hpp"
#include "core/text.hpp"
#include "core/views.hpp"
#include "dispatch/blocked.hpp"

namespace tilefold {
namespace {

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

void to_layout(const ConstTensorView& plain, const TensorView& blocked, BlockedLayout layout, int64_t groups,
               const Context& context) {
  convert(layout::Direction::to_blocked, plain, blocked, layout, groups, context);
}

void from_layout(const ConstTensorView& blocked, const TensorView& plain, BlockedLayout layout, int64_t groups,
                 const Context& context) {
  convert(layout::Direction::to_plain, blocked, plain, layout, groups, context);
}

}  // namespace tilefold

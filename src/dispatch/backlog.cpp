#include "dispatch/backlog.hpp"

#include <algorithm>
#include <utility>

#include "core/blocked.hpp"
#include "core/integer.hpp"
#include "core/views.hpp"
#include "dispatch/backends.hpp"

namespace tilefold {
namespace {

// `count` positions, `step` apart, from `first` on.
template <class View>
View slice(View view, int64_t first, int64_t count, int64_t step = 1) {
  const int64_t bytes = first * view.strides[2] * static_cast<int64_t>(element_bytes(view.dtype));
  view.data = const_cast<char*>(static_cast<const char*>(view.data)) + bytes;
  view.shape[2] = count;
  view.strides[2] *= step;
  return view;
}

// Copies each position of `from` to `repeats` positions of `to`. A Slope with no activation is a copy.
void copy(const ConstTensorView& from, const TensorView& to, int64_t repeats, const Context& context) {
  if (to.elements() == 0) return;
  Slope slope{.device = to.device,
              .batch = to.shape[0],
              .channels = to.shape[1],
              .extent = {1, repeats, from.shape[2]},
              .gradient = make_operand(from, BlockedLayout::none, to.shape[1]),
              .saved = {},
              .result = make_operand(slice(to, 0, from.shape[2], repeats), BlockedLayout::none, to.shape[1]),
              .activation = {},
              .has_result = true};
  if (repeats > 1) slope.result.stride[1] = to.strides[2];
  plan_slope_on_device(slope, target_for(to.device, context))
      ->run({from.data, nullptr, to.data, nullptr, nullptr, complete(context, to.device)});
}

}  // namespace

Buffer Room::at_least(Device device, size_t bytes) {
  const size_t held = memory_.buffer().bytes;
  if (bytes > held) memory_ = Memory(device, std::max(bytes, held + held / 2));
  return memory_.buffer();
}

ConstTensorView Backlog::stage(const ConstTensorView& chunk, Span wanted, const Context& context) {
  const int64_t received = length_with(chunk.shape[2]);
  // The span begins with all the copies of an element, or after them.
  const int64_t begin = wanted.begin <= received_ ? wanted.begin : wanted.begin / repeats_ * repeats_;
  const Span span{begin, std::max({wanted.begin, wanted.end, received})};
  const TensorDesc desc(chunk.dtype, {chunk.shape[0], chunk.shape[1], span.length()}, MemoryFormat::channels_last,
                        chunk.device);
  staged_ = {staged_room_.at_least(chunk.device, byte_range(desc).end).data, desc};
  staged_span_ = span;
  staged_received_ = received;

  // Calls `fill(place, first position)` for what the span has of these positions.
  const auto for_part = [&](int64_t first, int64_t end, auto fill) {
    first = std::max(first, span.begin);
    end = std::min(end, span.end);
    if (first < end && desc.elements() > 0) fill(slice(staged_, first - span.begin, end - first), first);
  };
  const auto clear = [&](const TensorView& place, int64_t) {
    if (zero_.data() == nullptr) {
      constexpr double kZero = 0;
      Memory zero(chunk.device, sizeof kZero);
      copy_memory(chunk.device, zero.data(), &kZero, sizeof kZero, context);
      zero_ = std::move(zero);
    }
    ConstTensorView zeros(zero_.data(), place);
    zeros.strides = {0, 0, 0};
    copy(zeros, place, 1, context);
  };
  for_part(span.begin, 0, clear);
  for_part(0, received_, [&](const TensorView& place, int64_t first) {
    copy(slice(held_, first - held_span_.begin, place.shape[2]), place, 1, context);
  });
  for_part(received_, received, [&](const TensorView& place, int64_t first) {
    copy(slice(chunk, (first - received_) / repeats_, place.shape[2] / repeats_), place, repeats_, context);
  });
  for_part(received, span.end, clear);
  return slice(staged_, wanted.begin - span.begin, std::max<int64_t>(wanted.length(), 0));
}

void Backlog::commit() {
  std::swap(held_room_, staged_room_);
  held_ = staged_;
  held_span_ = staged_span_;
  received_ = staged_received_;
}

}  // namespace tilefold

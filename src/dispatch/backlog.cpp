#include "dispatch/backlog.hpp"

#include <algorithm>
#include <utility>

#include "core/blocked.hpp"
#include "core/integer.hpp"
#include "core/views.hpp"
#include "dispatch/backends.hpp"

namespace tilefold {
namespace {

// A lead of up to this many positions beyond the window's own length costs less to copy than a second buffer does.
constexpr int64_t kShortLead = 64;

// `count` positions, `step` apart, from `first` on.
template <class View>
View slice(View view, int64_t first, int64_t count, int64_t step = 1) {
  const int64_t bytes = first * view.strides[2] * static_cast<int64_t>(element_bytes(view.dtype));
  view.data = const_cast<char*>(static_cast<const char*>(view.data)) + bytes;
  view.shape[2] = count;
  view.strides[2] *= step;
  return view;
}

TensorView dense_in(Room& room, const TensorDesc& chunk, int64_t length) {
  const TensorDesc desc(chunk.dtype, {chunk.shape[0], chunk.shape[1], length}, MemoryFormat::channels_last,
                        chunk.device);
  return {room.at_least(chunk.device, byte_range(desc).end).data, desc};
}

}  // namespace

Buffer Room::at_least(Device device, size_t bytes) {
  const size_t held = memory_.buffer().bytes;
  if (bytes > held) memory_ = Memory(device, std::max(bytes, held + held / 2));
  return memory_.buffer();
}

// Copies each position of `from` to `repeats` positions of `to`. A Slope with no activation is a copy.
void Backlog::write(const ConstTensorView& from, const TensorView& to, int64_t repeats, const Context& context) {
  if (to.elements() == 0) return;
  written_ += to.shape[2];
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

void Backlog::clear(const TensorView& place, const Context& context) {
  if (zero_.data() == nullptr) {
    constexpr double kZero = 0;
    Memory zero(place.device, sizeof kZero);
    copy_memory(place.device, zero.data(), &kZero, sizeof kZero, context);
    zero_ = std::move(zero);
  }
  ConstTensorView zeros(zero_.data(), place);
  zeros.strides = {0, 0, 0};
  write(zeros, place, 1, context);
}

ConstTensorView Backlog::stage(const ConstTensorView& chunk, Span wanted, const Context& context) {
  wanted.end = std::max(wanted.end, wanted.begin);
  const int64_t received = length_with(chunk.shape[2]);
  const bool far_ahead = received - wanted.end > wanted.length() + kShortLead;
  staged_in_place_ = far_ahead && received <= held_span_.end && held_span_.length() > 0;
  staged_received_ = received;
  // The span begins with all the copies of an element, or after them.
  const int64_t begin = wanted.begin <= received_ ? wanted.begin : wanted.begin / repeats_ * repeats_;
  const Span filled{staged_in_place_ ? std::max(held_span_.begin, received_) : begin, std::max(wanted.end, received)};
  const int64_t spare = far_ahead ? std::clamp<int64_t>(kMaxExtent - filled.length(), 0, filled.length()) : 0;
  staged_span_ = staged_in_place_ ? held_span_ : Span{begin, filled.end + spare};
  staged_ = staged_in_place_ ? held_ : dense_in(staged_room_, chunk, staged_span_.length());

  // Calls `fill(place, first position)` for those of these positions that are to be filled.
  const auto for_part = [&](int64_t first, int64_t end, auto fill) {
    first = std::max(first, filled.begin);
    end = std::min(end, filled.end);
    if (first < end && staged_.elements() > 0) fill(slice(staged_, first - staged_span_.begin, end - first), first);
  };
  const auto pad = [&](const TensorView& place, int64_t) { clear(place, context); };
  for_part(filled.begin, 0, pad);
  for_part(0, received_, [&](const TensorView& place, int64_t first) {
    write(slice(held_, first - held_span_.begin, place.shape[2]), place, 1, context);
  });
  for_part(received_, received, [&](const TensorView& place, int64_t first) {
    write(slice(chunk, (first - received_) / repeats_, place.shape[2] / repeats_), place, repeats_, context);
  });
  for_part(received, filled.end, pad);
  const ConstTensorView window = slice(staged_, wanted.begin - staged_span_.begin, wanted.length());
  if (!far_ahead) return window;
  const TensorView apart = dense_in(window_room_, chunk, wanted.length());
  write(window, apart, 1, context);
  return apart;
}

void Backlog::commit() {
  if (!staged_in_place_) std::swap(held_room_, staged_room_);
  held_ = staged_;
  held_span_ = staged_span_;
  received_ = staged_received_;
}

}  // namespace tilefold

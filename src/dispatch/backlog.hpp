// The part of a streamed signal that later outputs still need, dense and channels-last on the signal's device.
//
// A call lays it out afresh in the other of two buffers. So every window starts on an aligned address, equal chunks
// give equal plans, and a call that fails has changed nothing. A signal that is far ahead of what is wanted would be
// copied over and over that way. So it gets room to grow in place, and only the wanted window is copied out.
#pragma once

#include "dispatch/memory.hpp"
#include "plan/timeline.hpp"

namespace tilefold {

/// Memory that only grows.
class Room {
 public:
  /// What it held may be lost.
  Buffer at_least(Device device, size_t bytes);

 private:
  Memory memory_;
};

class Backlog {
 public:
  /// Each element of a chunk counts `repeats` times.
  explicit Backlog(int64_t repeats = 1) : repeats_(repeats) {}

  /// The signal's length so far, with a further chunk of this length.
  [[nodiscard]] int64_t length_with(int64_t chunk) const { return received_ + chunk * repeats_; }

  /// Lays out the signal from `wanted.begin` on, with `chunk` at its end, and gives a view of the wanted part.
  /// `wanted.begin` must not fall from one committed call to the next.
  ConstTensorView stage(const ConstTensorView& chunk, Span wanted, const Context& context);
  /// Keeps what was last staged.
  void commit();
  void reset() { received_ = 0, held_span_ = {}; }

  /// The positions that it has written, which stay within a few times those that were received or wanted.
  [[nodiscard]] int64_t written() const { return written_; }

 private:
  void write(const ConstTensorView& from, const TensorView& to, int64_t repeats, const Context& context);
  void clear(const TensorView& place, const Context& context);

  int64_t repeats_, received_ = 0, staged_received_ = 0, written_ = 0;
  Room held_room_, staged_room_, window_room_;
  TensorView held_, staged_;
  Span held_span_, staged_span_;  // what those have room for
  bool staged_in_place_ = false;
  Memory zero_;  // one element, of any type
};

}  // namespace tilefold

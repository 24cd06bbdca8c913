// Every conversion between a plain and a blocked tensor, lowered to one form that both devices copy.
//
// A Move is a box of indices. An index gives an offset into each tensor and a channel, all three linear in it. Where
// the channel lies outside [0, channels), the blocked element is padding: it is written as 0, or not read. That covers
// a last block that is not full, and the zeros beside the diagonal of grouped weights.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "tilefold/layout.hpp"

namespace tilefold::layout {

enum class Direction { to_blocked, to_plain };

/// Strides count elements.
struct MoveAxis {
  int64_t extent = 1;
  int64_t plain = 0;
  int64_t blocked = 0;
  int64_t channel = 0;
};

struct Move {
  /// Lanes, blocks, three axes of taps, and three of grouped output channels.
  static constexpr int kMostAxes = 8;

  /// Starts with the lanes of one block, which stay axis 0.
  Move(Direction direction, int64_t element_bytes, int64_t channels, int64_t lanes, int64_t plain_step,
       int64_t blocked_step)
      : direction(direction), element_bytes(element_bytes), channels(channels) {
    axes[0] = {lanes, plain_step, blocked_step, 1};
  }
  Move() = default;

  /// Merges the axis with one that continues it, and keeps those after the lanes in the order of the plain strides.
  Move& add(MoveAxis axis);
  /// Drops the first `count` indices of an axis.
  void skip(int axis, int64_t count);
  [[nodiscard]] int64_t elements() const;

  Direction direction = Direction::to_blocked;
  int64_t element_bytes = 0;
  int64_t channels = 0;
  MoveAxis origin;  ///< the offsets and the channel of index 0
  std::array<MoveAxis, kMostAxes> axes{};
  int rank = 1;
};

/// The moves of one conversion. No two write the same element, and none is empty.
class Moves {
 public:
  void add(const Move& move) {
    if (move.elements() > 0 && (move.channels > 0 || move.direction == Direction::to_blocked))
      moves_.at(count_++) = move;
  }
  [[nodiscard]] const Move* begin() const { return moves_.data(); }
  [[nodiscard]] const Move* end() const { return moves_.data() + count_; }

 private:
  std::array<Move, 4> moves_;
  size_t count_ = 0;
};

/// The tensors must have passed `check_blocked`.
Moves conversion(Direction direction, const TensorDesc& plain, const TensorDesc& blocked, BlockedLayout layout,
                 int64_t groups);

/// Zeroes the lanes of blocked activations that lie past `channels`. It reads nothing.
Moves clearing_of_padding(const TensorDesc& blocked, BlockedLayout layout, int64_t channels);

}  // namespace tilefold::layout

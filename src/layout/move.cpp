#include "layout/move.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/blocked.hpp"
#include "core/integer.hpp"

namespace tilefold::layout {
namespace {

bool continues(const MoveAxis& inner, const MoveAxis& outer) {
  return outer.plain == inner.plain * inner.extent && outer.blocked == inner.blocked * inner.extent &&
         outer.channel == inner.channel * inner.extent;
}

// The stride of an axis of one element may be anything, and so must not enter a product.
TensorDesc with_live_strides(TensorDesc tensor) {
  for (int i = 0; i < tensor.shape.size(); ++i) {
    if (tensor.shape[i] == 1) tensor.strides[i] = 1;
  }
  return tensor;
}

// The lanes and the blocks of the plain tensor's `axis`.
Move channel_move(Direction direction, const TensorDesc& plain, int axis, const TensorDesc& blocked, int64_t blocks,
                  int64_t block_stride) {
  const int64_t c0 = c0_of(blocked), step = plain.strides[axis];
  return Move(direction, static_cast<int64_t>(element_bytes(plain.dtype)), plain.shape[axis], c0, step,
              blocked.strides[blocked.shape.size() - 1])
      .add({blocks, c0 * step, block_stride, c0});
}

// The rows [first, end) of fractals, as padding alone.
Move blank_rows(Move move, int64_t first, int64_t end, int64_t row_stride) {
  move.channels = 0;
  move.origin.blocked += first * row_stride;
  return move.add({end - first, 0, row_stride, 0});
}

void add_activations(Moves& moves, Direction direction, const TensorDesc& plain, const TensorDesc& blocked,
                     BlockedLayout layout) {
  const TensorDesc blocks = blocks_of(blocked, "the blocked tensor", layout);
  Move move = channel_move(direction, plain, 1, blocked, blocks.shape[1], blocks.strides[1]);
  for (int i = 0; i < plain.shape.size(); ++i) {
    if (i != 1) move.add({plain.shape[i], plain.strides[i], blocks.strides[i], 0});
  }
  moves.add(move);
}

void add_matrices(Moves& moves, Direction direction, const TensorDesc& plain, const TensorDesc& blocked) {
  const int batch_axes = plain.shape.size() - 2;
  const int64_t rows = plain.shape[batch_axes], row_stride = blocked.strides[batch_axes + 2];
  Move move =
      channel_move(direction, plain, batch_axes + 1, blocked, blocked.shape[batch_axes], blocked.strides[batch_axes]);
  for (int i = 0; i < batch_axes; ++i) move.add({plain.shape[i], plain.strides[i], blocked.strides[i], 0});
  moves.add(blank_rows(move, rows, round_up(rows, kFractalRows), row_stride));
  moves.add(move.add({rows, plain.strides[batch_axes], row_stride, 0}));
}

void add_weights(Moves& moves, Direction direction, const TensorDesc& plain, const TensorDesc& blocked,
                 int64_t groups) {
  const int64_t in = plain.shape[1], out = plain.shape[0] / groups, out_step = plain.strides[0];
  const int64_t merged = merged_groups(plain.shape, c0_of(blocked), groups), row_stride = blocked.strides[2];
  const int64_t blocks = ceil_div(merged * in, c0_of(blocked));
  const int rank = plain.shape.size();
  const int64_t plane = plain.shape[rank - 1] * (rank > 3 ? plain.shape[rank - 2] : 1) * blocked.strides[0];
  Move filter = channel_move(direction, plain, 1, blocked, blocks, plane);
  filter.add({plain.shape[rank - 1], plain.strides[rank - 1], blocked.strides[0], 0});
  if (rank > 3)
    filter.add({plain.shape[rank - 2], plain.strides[rank - 2], plain.shape[rank - 1] * blocked.strides[0], 0});
  if (rank > 4) filter.add({plain.shape[2], plain.strides[2], blocks * plane, 0});
  const int64_t filter_stride = (rank > 4 ? plain.shape[2] : 1) * blocks * plane;

  const auto add_filters = [&](int64_t first, int64_t count, int64_t members) {
    Move move = filter;
    move.origin = {.plain = first * merged * out * out_step, .blocked = first * filter_stride};
    move.add({count, merged * out * out_step, filter_stride, 0});
    moves.add(blank_rows(move, members * out, blocked.shape[1] * kFractalRows, row_stride));
    // Each member's channels start `in` lanes after those of the one before.
    move.add({members, out * out_step - in * plain.strides[1], out * row_stride, -in});
    moves.add(move.add({out, out_step, row_stride, 0}));
  };
  add_filters(0, groups / merged, merged);
  if (groups % merged != 0) add_filters(groups / merged, 1, groups % merged);
}

}  // namespace

Move& Move::add(MoveAxis axis) {
  if (axis.extent == 1) return *this;
  for (int i = 1; i < rank; ++i) {
    const bool is_inner = continues(axis, axes[i]);
    if (!is_inner && !continues(axes[i], axis)) continue;
    MoveAxis both = is_inner ? axis : axes[i];
    both.extent = axis.extent * axes[i].extent;
    std::shift_left(axes.begin() + i, axes.begin() + rank--, 1);
    return add(both);
  }
  int place = rank++;
  for (; place > 1 && std::abs(axes[place - 1].plain) > std::abs(axis.plain); --place) axes.at(place) = axes[place - 1];
  axes.at(place) = axis;
  return *this;
}

void Move::skip(int axis, int64_t count) {
  origin.plain += count * axes[axis].plain;
  origin.blocked += count * axes[axis].blocked;
  origin.channel += count * axes[axis].channel;
  axes[axis].extent -= count;
}

int64_t Move::elements() const {
  int64_t count = 1;
  for (int i = 0; i < rank; ++i) count *= axes[i].extent;
  return count;
}

Moves conversion(Direction direction, const TensorDesc& plain, const TensorDesc& blocked, BlockedLayout layout,
                 int64_t groups) {
  Moves moves;
  if (blocked.elements() == 0) return moves;
  const TensorDesc live_plain = with_live_strides(plain), live_blocked = with_live_strides(blocked);
  if (holds_activations(layout)) {
    add_activations(moves, direction, live_plain, live_blocked, layout);
  } else if (holds_weights(layout)) {
    add_weights(moves, direction, live_plain, live_blocked, groups);
  } else {
    add_matrices(moves, direction, live_plain, live_blocked);
  }
  return moves;
}

Moves clearing_of_padding(const TensorDesc& blocked, BlockedLayout layout, int64_t channels) {
  Moves moves;
  const int64_t c0 = c0_of(blocked), used = channels % c0;
  if (used == 0) return moves;
  const TensorDesc blocks = blocks_of(with_live_strides(blocked), "the blocked tensor", layout);
  Move move(Direction::to_blocked, static_cast<int64_t>(element_bytes(blocked.dtype)), 0, c0, 1,
            blocked.strides[blocked.shape.size() - 1]);
  move.origin.blocked = channels / c0 * blocks.strides[1];
  move.skip(0, used);
  for (int i = 0; i < blocks.shape.size(); ++i) {
    if (i != 1) move.add({blocks.shape[i], blocks.strides[i], blocks.strides[i], 0});
  }
  moves.add(move);
  return moves;
}

}  // namespace tilefold::layout

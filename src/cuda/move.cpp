#include "cuda/move.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "core/integer.hpp"
#include "core/views.hpp"
#include "cuda/kernels/move_arguments.hpp"
#include "cuda/module.hpp"
#include "cuda/operands.hpp"

namespace tilefold::cuda {
namespace {

using layout::Direction;
using layout::Move;
using layout::MoveAxis;

static_assert(kMostMoveAxes == Move::kMostAxes);
// More positions to a thread keep more loads in flight, but spread a warp's accesses over more lines.
constexpr int64_t kCopiedRun = 2;
constexpr int64_t kTurnedRun = 4;
// A thread holds all the taps of a filter that has no more than this.
constexpr int64_t kMostTaps = 27;
// Threads and positions are counted in 31 bits.
constexpr int64_t kMostLaunchElements = int64_t{1} << 30;

// What one thread moves: the constants of move.cu, and the axes of its positions. Axis 0 stands for none.
struct Share {
  int64_t lanes = 1, run = 1, row = 1, piece = 1;
  bool lanes_inner = true;
  int axis = 0, row_axis = 0;
};

// The most elements, up to `most`, that every access can take at once if accesses step by that many along `along` and
// cover the axes `skipped`.
int64_t widest(const Move& move, int64_t MoveAxis::*side, const void* data, int64_t most, int along,
               std::initializer_list<int> skipped = {}) {
  if (move.axes[along].*side != 1) return 1;
  int64_t bits = most | alignment_of(data) / move.element_bytes | move.origin.*side;
  for (int i = 0; i < move.rank; ++i) {
    if (i != along && std::ranges::count(skipped, i) == 0) bits |= move.axes[i].*side;
  }
  return bits & -bits;
}

int find_axis(const Move& move, int64_t MoveAxis::*side, int64_t stride) {
  for (int i = 1; i < move.rank; ++i) {
    if (move.axes[i].channel == 0 && move.axes[i].*side == stride) return i;
  }
  return 0;
}

Share share_of(const Move& move, const void* plain, const void* blocked) {
  const MoveAxis& lanes = move.axes[0];
  const int64_t full = kFullAlignment / move.element_bytes;
  Share share;
  share.lanes = widest(move, &MoveAxis::blocked, blocked, full | lanes.extent, 0);
  if (move.channels == 0) return share;
  const int inner = lanes.plain == 1 ? 0 : find_axis(move, &MoveAxis::plain, 1);
  if (inner == 0) {
    share.piece = widest(move, &MoveAxis::plain, plain, share.lanes, 0);
    share.axis = find_axis(move, &MoveAxis::blocked, lanes.extent);
    share.run = share.row = share.axis > 0 ? kCopiedRun : 1;
    return share;
  }
  share.lanes_inner = false;
  share.axis = inner;
  const int64_t row = move.axes[inner].extent;
  const int outer = lanes.plain == row ? 0 : find_axis(move, &MoveAxis::plain, row);
  if (lanes.plain <= kMostTaps && lanes.plain == row * (outer > 0 ? move.axes[outer].extent : 1)) {
    // The lanes' taps follow each other, so pieces may span them.
    share.run = lanes.plain;
    share.row = row;
    share.row_axis = outer;
    share.piece = widest(move, &MoveAxis::plain, plain, share.lanes, inner, {0, outer});
  } else {
    share.run = share.row = share.piece = widest(move, &MoveAxis::plain, plain, std::min(full, kTurnedRun), inner);
  }
  return share;
}

Program program_of(const Move& move, const Share& share, const Target& target) {
  Program program("move.cu", DType::float32, target);
  program.set("SIZE", move.element_bytes);
  program.set("TO_BLOCKED", move.direction == Direction::to_blocked);
  program.set("LANES", share.lanes);
  program.set("RUN", share.run);
  program.set("ROW", share.row);
  program.set("PIECE", share.piece);
  program.set("LANES_INNER", share.lanes_inner);
  return program;
}

MoveArguments arguments_of(const Move& move, const Share& share, const void* plain, const void* blocked) {
  const int64_t size = move.element_bytes;
  const auto at = [&](const void* data, int64_t offset) {
    return static_cast<char*>(const_cast<void*>(data)) + offset * size;
  };
  const MoveAxis along = share.axis > 0 ? move.axes[share.axis] : MoveAxis{};
  const MoveAxis rows = share.row_axis > 0 ? move.axes[share.row_axis] : MoveAxis{};
  MoveArguments a{.plain = move.channels > 0 ? at(plain, move.origin.plain) : nullptr,
                  .blocked = at(blocked, move.origin.blocked),
                  .plain_lane = move.axes[0].plain * size,
                  .plain_position = along.plain * size,
                  .blocked_position = along.blocked * size,
                  .blocked_row = rows.blocked * size,
                  .first_channel = move.origin.channel,
                  .channels = move.channels,
                  .positions = static_cast<int>(along.extent * rows.extent),
                  .threads = 1,
                  .rank = 0,
                  .axes = {}};
  for (int i = 0; i < move.rank; ++i) {
    const MoveAxis& axis = move.axes[i];
    const int64_t step = i == 0 ? share.lanes : i == share.axis ? share.row : i == share.row_axis ? axis.extent : 1;
    const int64_t count = ceil_div(axis.extent, step);
    if (count == 1) continue;
    a.axes[a.rank++] = {axis.plain * step * size, axis.blocked * step * size, axis.channel * step, divisor(count),
                        i > 0 && i == share.axis ? static_cast<int>(step) : 0};
    a.threads *= static_cast<int>(count);
  }
  return a;
}

}  // namespace

Program move_program(const Move& move, const void* from, const void* to, const Target& target) {
  const bool to_blocked = move.direction == Direction::to_blocked;
  return program_of(move, share_of(move, to_blocked ? from : to, to_blocked ? to : from), target);
}

void move_on_device(const Move& move, const void* from, void* to, int device, const Context& context) {
  if (move.elements() > kMostLaunchElements) {
    const auto* longest = std::max_element(move.axes.data(), move.axes.data() + move.rank,
                                           [](const MoveAxis& a, const MoveAxis& b) { return a.extent < b.extent; });
    const auto axis = static_cast<int>(longest - move.axes.data());
    Move first = move, second = move;
    first.axes[axis].extent = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(longest->extent - 1)));
    second.skip(axis, first.axes[axis].extent);
    move_on_device(first, from, to, device, context);
    return move_on_device(second, from, to, device, context);
  }
  const bool to_blocked = move.direction == Direction::to_blocked;
  const void *plain = to_blocked ? from : to, *blocked = to_blocked ? to : from;
  const Share share = share_of(move, plain, blocked);
  const MoveArguments a = arguments_of(move, share, plain, blocked);
  const void* pointer = &a;
  launch_function(loaded_function(program_of(move, share, device_info(device).target), Entry::convolve, device), device,
                  {ceil_div(a.threads, kMoveThreads), kMoveThreads}, context, &pointer);
}

}  // namespace tilefold::cuda

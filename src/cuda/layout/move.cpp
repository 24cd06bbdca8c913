#include "cuda/layout/move.hpp"

#include <algorithm>
#include <bit>

#include "core/integer.hpp"
#include "core/views.hpp"
#include "cuda/conv/operands.hpp"
#include "cuda/layout/move_arguments.hpp"
#include "cuda/runtime/module.hpp"

namespace tilefold::cuda {
namespace {

using layout::Direction;
using layout::Move;
using layout::MoveAxis;

static_assert(kMostMoveAxes == Move::kMostAxes);
// More positions to a thread make wider accesses to the plain tensor, but spread those to the blocked one.
constexpr int64_t kMostRun = 2;
// Threads and positions are counted in 31 bits.
constexpr int64_t kMostLaunchElements = int64_t{1} << 30;

// What one thread moves: the constants of move.cu, and the axis of its positions, or 0 if its lanes are inner.
struct Share {
  int64_t lanes = 1, run = 1, piece = 1;
  int axis = 0;
  int64_t staged_threads = 0;  // in a block, if that stages its stores
  bool by_lane = false;
};

// The most elements, a power of two that divides `most`, that every access along this axis can take at once.
int64_t widest(const Move& move, int64_t MoveAxis::*side, const void* data, int64_t most, int along) {
  if (move.axes[along].*side != 1) return 1;
  int64_t bits = most | alignment_of(data) / move.element_bytes | move.origin.*side;
  for (int i = 0; i < move.rank; ++i) {
    if (i != along) bits |= move.axes[i].*side;
  }
  return bits & -bits;
}

// The fewest threads whose elements are one stretch of the plain tensor, or 0 unless all stretches follow each other.
int64_t threads_in_stretch(const Move& move, int64_t lanes_each) {
  const MoveAxis& lanes = move.axes[0];
  int64_t threads = lanes.extent / lanes_each, dense = 1;
  int i = 1;
  const auto follow = [&](int64_t up_to) {
    int64_t count = 1;
    for (; i < move.rank && dense != up_to && move.axes[i].plain == dense && move.axes[i].channel == 0; ++i)
      dense *= move.axes[i].extent, count *= move.axes[i].extent;
    return count;
  };
  threads *= follow(lanes.plain);
  if (dense != lanes.plain || move.origin.channel != 0) return 0;
  int64_t channels = lanes.extent;
  if (i < move.rank && move.axes[i].channel == channels && move.axes[i].plain == dense * channels)
    channels *= move.axes[i++].extent;
  if (move.channels > channels || move.channels <= channels - lanes.extent) return 0;
  dense *= move.channels;
  follow(0);
  return i == move.rank ? threads : 0;
}

// Whether the only padding is at the end of the lanes.
bool has_whole_lanes(const Move& move) {
  return move.origin.channel == 0 && std::all_of(move.axes.data(), move.axes.data() + move.rank,
                                                 [](const MoveAxis& axis) { return axis.channel >= 0; });
}

Share share_of(const Move& move, const void* plain, const void* blocked) {
  Share share;
  share.lanes = widest(move, &MoveAxis::blocked, blocked, move.axes[0].extent, 0);
  if (move.channels == 0) return share;
  for (int i = 1; i < move.rank && move.axes[0].plain != 1; ++i) {
    if (move.axes[i].plain == 1 && move.axes[i].channel == 0) share.axis = i;
  }
  share.piece = widest(move, &MoveAxis::plain, plain, share.axis > 0 ? kMostRun : share.lanes, share.axis);
  if (share.axis > 0) share.run = share.piece;
  if (move.direction == Direction::to_blocked || share.piece * move.element_bytes > 2 || share.run > 1) return share;
  // A whole sector to a thread: half as many indices to work out, and a warp's stores lie in longer runs.
  if (share.lanes * move.element_bytes == 16 && move.axes[0].extent % (2 * share.lanes) == 0) share.lanes *= 2;
  if (const int64_t stretch = threads_in_stretch(move, share.lanes); stretch > 0)
    share.staged_threads = kMoveThreads / stretch * stretch;
  if (share.staged_threads == 0 && share.axis == 1 && share.lanes == move.axes[0].extent &&
      move.axes[1].extent >= kMoveThreads && has_whole_lanes(move)) {
    share.by_lane = true;
    share.staged_threads = ceil_div(move.axes[1].extent, ceil_div(move.axes[1].extent, kMoveThreads));
  }
  return share;
}

char* end_of_plain(const Move& move, char* start) {
  int64_t elements = move.channels;
  for (int i = 1; i < move.rank; ++i) elements *= move.axes[i].channel == 0 ? move.axes[i].extent : 1;
  return start + elements * move.element_bytes;
}

Program program_of(const Move& move, const Share& share, const Target& target) {
  Program program("cuda/layout/move.cu", DType::float32, target);
  program.set("SIZE", move.element_bytes);
  program.set("TO_BLOCKED", move.direction == Direction::to_blocked);
  program.set("LANES", share.lanes);
  program.set("RUN", share.run);
  program.set("PIECE", share.piece);
  program.set("LANES_INNER", share.axis == 0);
  program.set("STAGED", share.staged_threads > 0);
  program.set("BY_LANE", share.by_lane);
  return program;
}

MoveArguments arguments_of(const Move& move, const Share& share, const void* plain, const void* blocked) {
  const int64_t size = move.element_bytes;
  const auto at = [&](const void* data, int64_t offset) {
    return static_cast<char*>(const_cast<void*>(data)) + offset * size;
  };
  const MoveAxis along = share.axis > 0 ? move.axes[share.axis] : MoveAxis{};
  MoveArguments a{.plain = move.channels > 0 ? at(plain, move.origin.plain) : nullptr,
                  .blocked = at(blocked, move.origin.blocked),
                  .plain_lane = move.axes[0].plain * size,
                  .plain_position = along.plain * size,
                  .blocked_position = along.blocked * size,
                  .first_channel = move.origin.channel,
                  .channels = move.channels,
                  .plain_end = nullptr,
                  .positions = static_cast<int>(along.extent),
                  .threads = 1,
                  .block_threads = share.staged_threads > 0 ? static_cast<int>(share.staged_threads) : kMoveThreads,
                  .rank = 0,
                  .axes = {}};
  if (share.staged_threads > 0) a.plain_end = end_of_plain(move, a.plain);
  for (int i = 0; i < move.rank; ++i) {
    const MoveAxis& axis = move.axes[i];
    const int64_t step = i == 0 ? share.lanes : i == share.axis ? share.run : 1;
    const int64_t count = round_up(ceil_div(axis.extent, step), share.by_lane && i == 1 ? share.staged_threads : 1);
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
  const int64_t stage_bytes =
      share.staged_threads > 0 ? share.lanes * (kMoveThreads * move.element_bytes + 16) + 16 : 0;
  Module::of(program_of(move, share, device_info(device).target), device)
      .launch(Entry::run, {ceil_div(a.threads, a.block_threads), kMoveThreads, stage_bytes}, context, a);
}

}  // namespace tilefold::cuda

// A Move is cut into boxes that are contiguous for some cache lines in both tensors, and those are taken in the
// source's order. A large move puts each box together in the cache and streams it out in whole lines, so
// that the destination is never read, as in a large memcpy.
#include "layout/host_move.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "core/integer.hpp"
#include "layout/panel.hpp"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace tilefold::layout {
namespace {

constexpr int64_t kLineBytes = 64;
// Large enough for the hardware to prefetch a box's source, and small enough for a thread's stack.
constexpr int64_t kBoxBytes = 64 << 10;
// Longer pieces of the destination leave fewer partial lines, but make more streams of the source.
constexpr int64_t kPieceBytes = 1024;
// Below this, a call for each panel would take as long as the copy.
constexpr int64_t kSmallPanelBytes = 1024;
// Less than this is not worth waking a thread for.
constexpr int64_t kJobBytes = 128 << 10;

using Index = std::array<int64_t, Move::kMostAxes>;
using Order = std::array<int, Move::kMostAxes>;

#if defined(__x86_64__)
constexpr bool kCanStream = true;
void stream_line(char* to, const char* from) {
  for (int i = 0; i < 4; ++i)
    _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i, _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + i));
}
void finish_streaming() { _mm_sfence(); }
#else
constexpr bool kCanStream = false;  // ARM cores notice by themselves that whole lines are overwritten
void stream_line(char* to, const char* from) { std::memcpy(to, from, kLineBytes); }
void finish_streaming() {}
#endif

void stream(char* to, const char* from, int64_t bytes) {
  int64_t done = std::min(bytes, static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kLineBytes));
  if (done > 0) std::memcpy(to, from, done);
  for (; done + kLineBytes <= bytes; done += kLineBytes) stream_line(to + done, from + done);
  if (done < bytes) std::memcpy(to + done, from + done, bytes - done);
}

// Nested loops that keep three sums up to date, the first loop innermost.
class Walk {
 public:
  using Sums = std::array<int64_t, 3>;

  void add(int64_t count, const Sums& steps) {
    if (count > 1) loops_[depth_++] = {count, 0, steps};
  }
  /// False after the last index.
  bool next() {
    for (int i = 0; i < depth_; ++i) {
      Loop& loop = loops_[i];
      const int64_t change = ++loop.at < loop.count ? 1 : 1 - loop.count;
      for (size_t k = 0; k < sums.size(); ++k) sums[k] += change * loop.steps[k];
      if (change == 1) return true;
      loop.at = 0;
    }
    return false;
  }

  Sums sums{};

 private:
  struct Loop {
    int64_t count, at;
    Sums steps;
  };
  std::array<Loop, Move::kMostAxes> loops_;
  int depth_ = 0;
};

class Mover {
 public:
  Mover(const Move& move, const void* from, void* to, int64_t streamed_bytes)
      : move_(move),
        kernels_(panel_kernels(move.element_bytes)),
        to_blocked_(move.direction == Direction::to_blocked),
        from_(static_cast<char*>(const_cast<void*>(from))),
        to_(static_cast<char*>(to)) {
    for (int i = 0; i < move.rank; ++i) {
      from_step_[i] = to_blocked_ ? move.axes[i].plain : move.axes[i].blocked;
      to_step_[i] = to_blocked_ ? move.axes[i].blocked : move.axes[i].plain;
    }
    from_order_ = order_of(move.channels > 0 ? from_step_ : to_step_);
    to_order_ = order_of(to_step_);
    box_.fill(1);
    box_[0] = std::min(move.axes[0].extent, kLineBytes);
    grow(to_order_, kPieceBytes, true);
    grow(from_order_, kBoxBytes, false);
    for (int i = 1; i < move.rank; ++i) {
      if (move.axes[i].channel == 0 && (run_ < 0 || worth_as_run(i) > worth_as_run(run_))) run_ = i;
    }
    streams_ = kCanStream && move.elements() * move.element_bytes >= streamed_bytes && to_step_[to_order_[0]] == 1;
  }

  [[nodiscard]] int64_t boxes() const {
    int64_t count = 1;
    for (int i = 0; i < move_.rank; ++i) count *= ceil_div(move_.axes[i].extent, box_[i]);
    return count;
  }

  void copy_boxes(int64_t first, int64_t end) const {
    for (int64_t index = first; index < end; ++index) {
      const Box box = box_at(index);
      if (!streams_ || !stream_box(box)) copy_box(box, to_ + box.to * move_.element_bytes, to_step_);
    }
    if (streams_) finish_streaming();
  }

 private:
  struct Box {
    Index size;
    int64_t from, to, channel;
  };

  [[nodiscard]] Order order_of(const Index& steps) const {
    Order order{};
    for (int i = 0; i < move_.rank; ++i) {
      int place = i;
      for (; place > 0 && std::abs(steps[order[place - 1]]) > std::abs(steps[i]); --place)
        order[place] = order[place - 1];
      order[place] = i;
    }
    return order;
  }

  // Widens the box along the axes in turn, until those axes (`piece`) or else all of them hold so many bytes.
  void grow(const Order& order, int64_t bytes, bool piece) {
    int64_t inner = move_.element_bytes;
    for (int i = 0; i < move_.rank; ++i) {
      int64_t& size = box_[order[i]];
      const int64_t extent = move_.axes[order[i]].extent;
      const int64_t others = std::accumulate(box_.begin(), box_.end(), move_.element_bytes, std::multiplies()) / size;
      const int64_t room = kBoxBytes / others;
      int64_t wanted = piece ? std::min(room, ceil_div(bytes, inner)) : room;
      if (wanted < extent && wanted > kLineBytes) wanted -= wanted % kLineBytes;  // pieces then end with a line
      size = std::clamp(wanted, size, extent);
      if (size < extent) return;
      inner *= size;
    }
  }

  // Panels run along the axis that lets them be transposed in vectors, or else along the longest.
  [[nodiscard]] int64_t worth_as_run(int axis) const {
    return move_.axes[axis].plain == 1 && move_.axes[0].plain != 1 ? kBoxBytes + 1 : box_[axis];
  }

  [[nodiscard]] Box box_at(int64_t index) const {
    const MoveAxis& origin = move_.origin;
    Box box{box_, to_blocked_ ? origin.plain : origin.blocked, to_blocked_ ? origin.blocked : origin.plain,
            origin.channel};
    for (int i = 0; i < move_.rank; ++i) {
      const int axis = from_order_[i];
      const int64_t extent = move_.axes[axis].extent, count = ceil_div(extent, box_[axis]);
      const int64_t first = index % count * box_[axis];
      index /= count;
      box.size[axis] = std::min(box_[axis], extent - first);
      box.from += first * from_step_[axis];
      box.to += first * to_step_[axis];
      box.channel += first * move_.axes[axis].channel;
    }
    return box;
  }

  [[nodiscard]] bool is_full(const Box& box) const {
    int64_t least = box.channel, most = box.channel;
    for (int i = 0; i < move_.rank; ++i)
      (move_.axes[i].channel < 0 ? least : most) += (box.size[i] - 1) * move_.axes[i].channel;
    return least >= 0 && most < move_.channels;
  }

  // Small panels, such as a filter's, are stacked along the longest axis on which their padding stays the same.
  [[nodiscard]] int stacking_axis(const Box& box, int64_t positions) const {
    if (box.size[0] * positions * move_.element_bytes >= kSmallPanelBytes) return -1;
    const bool full = is_full(box);
    int best = -1;
    for (int axis = 1; axis < move_.rank; ++axis) {
      if (axis == run_ || (!full && move_.axes[axis].channel != 0)) continue;
      if (best < 0 || box.size[axis] > box.size[best]) best = axis;
    }
    return best;
  }

  void copy_box(const Box& box, char* to, const Index& to_step) const {
    const auto on = [](int axis, const Index& values, int64_t otherwise) {
      return axis < 0 ? otherwise : values[axis];
    };
    const int64_t bytes = move_.element_bytes, lanes = box.size[0], positions = on(run_, box.size, 1);
    const int stack = stacking_axis(box, positions);
    const int64_t layers = on(stack, box.size, 1);
    Panel source{nullptr, from_step_[0], on(run_, from_step_, 0), on(stack, from_step_, 0)};
    Panel target{nullptr, to_step[0], on(run_, to_step, 0), on(stack, to_step, 0)};
    Walk walk;
    walk.sums = {box.from, 0, box.channel};
    for (int i = 0; i < move_.rank; ++i) {
      const int axis = from_order_[i];
      if (axis != 0 && axis != run_ && axis != stack)
        walk.add(box.size[axis], {from_step_[axis], to_step[axis], move_.axes[axis].channel});
    }
    do {
      const auto [from_at, to_at, channel] = walk.sums;
      const int64_t first = std::max<int64_t>(-channel, 0), end = std::min(move_.channels - channel, lanes);
      for (int64_t layer = 0; to_blocked_ && end - first < lanes && layer < layers; ++layer) {
        target.data = to + (to_at + layer * target.layer_step) * bytes;
        kernels_.clear(target, lanes, positions);
      }
      if (first >= end) continue;
      source.data = from_ + (from_at + first * source.lane_step) * bytes;
      target.data = to + (to_at + first * target.lane_step) * bytes;
      kernels_.copy(source, target, end - first, positions, layers);
    } while (walk.next());
  }

  // Padding leaves holes in a plain destination. Whole pieces can still be written if all of it comes after one even
  // run of channels: gives the last axis of that run, or else -1.
  [[nodiscard]] int end_of_channel_run(const Box& box) const {
    int last = 0;
    for (int i = 0; i < move_.rank; ++i) {
      const int axis = to_order_[i];
      if (axis == 0 || move_.axes[axis].channel == 0 || box.size[axis] == 1) continue;
      if (i == 0 || to_order_[i - 1] != 0 || move_.axes[axis].channel != box.size[0] ||
          to_step_[axis] != box.size[0] * to_step_[0])
        return -1;
      last = axis;
    }
    return box.channel >= 0 && box.channel < move_.channels ? last : -1;
  }

  // False, with nothing written, if the box has holes.
  [[nodiscard]] bool stream_box(const Box& box) const {
    const bool clipped = !to_blocked_ && !is_full(box);
    const int clipped_axis = clipped ? end_of_channel_run(box) : -1;
    if (clipped && clipped_axis < 0) return false;
    const int64_t bytes = move_.element_bytes;
    Index steps{};                // of the buffer
    int64_t step = 1, piece = 0;  // a piece is contiguous in the destination too
    Walk pieces;
    for (int i = 0; i < move_.rank; ++i) {
      const int axis = to_order_[i];
      if (piece == 0 && box.size[axis] > 1 && to_step_[axis] != step) {
        piece = step;
        if (step * bytes % (4 * kLineBytes) == 0) step += kLineBytes / bytes;  // or pieces crowd into a few cache sets
      }
      const int64_t live = move_.channels - box.channel;
      if (piece != 0 && clipped && axis == 0 && clipped_axis != 0) return false;
      if (piece != 0) pieces.add(axis == clipped_axis ? live : box.size[axis], {step, to_step_[axis], 0});
      steps[axis] = step;
      step = axis == clipped_axis ? steps[0] * live : step * box.size[axis];
    }
    piece = (piece == 0 ? step : piece) * bytes;
    const auto start = [&] { return to_ + (box.to + pieces.sums[1]) * bytes; };
    // A partial line is read before it is written, and every later store would wait for that.
    do {
      if (reinterpret_cast<uintptr_t>(start()) % kLineBytes != 0) __builtin_prefetch(start(), 1);
      if (reinterpret_cast<uintptr_t>(start() + piece) % kLineBytes != 0) __builtin_prefetch(start() + piece - 1, 1);
    } while (pieces.next());
    alignas(kLineBytes) std::array<char, kBoxBytes + kBoxBytes / 4> buffer;
    copy_box(box, buffer.data(), steps);
    do {
      stream(start(), buffer.data() + pieces.sums[0] * bytes, piece);
    } while (pieces.next());
    return true;
  }

  const Move& move_;
  PanelKernels kernels_;
  bool to_blocked_, streams_ = false;
  char *from_, *to_;
  Index from_step_{}, to_step_{}, box_{};
  Order from_order_{}, to_order_{};  // the axes, innermost first
  int run_ = -1;                     // the axis of a panel's positions, if there is one
};

}  // namespace

void move_on_host(const Move& move, const void* from, void* to, Executor* executor, int64_t streamed_bytes) {
  struct Work {
    Mover mover;
    int64_t boxes;
    int jobs = 1;
  } work{{move, from, to, streamed_bytes}, work.mover.boxes()};
  if (executor != nullptr) {
    work.jobs = static_cast<int>(
        std::min<int64_t>({1 + move.elements() * move.element_bytes / kJobBytes, work.boxes, executor->concurrency()}));
  }
  if (work.jobs == 1) return work.mover.copy_boxes(0, work.boxes);
  const auto job = [](void* state, int index) {
    const auto& [mover, boxes, jobs] = *static_cast<const Work*>(state);
    mover.copy_boxes(boxes * index / jobs, boxes * (index + 1) / jobs);
  };
  executor->run(work.jobs, job, &work);
}

}  // namespace tilefold::layout

// A Move is cut into boxes that are contiguous for some cache lines in both tensors, and those are taken in the
// source's order. A large move puts each box together in the first-level cache and streams it out in whole lines, so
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
// A box's source and its copy share the first-level cache.
constexpr int64_t kBoxBytes = 16 << 10;
// Longer pieces of the destination leave fewer partial lines, but make more streams of the source.
constexpr int64_t kPieceBytes = 512;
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
    Box next = box_at(first);
    for (int64_t index = first; index < end; ++index) {
      const Box box = next;
      if (index + 1 < end) next = box_at(index + 1);
      // Padding leaves holes in a plain destination, which whole pieces would overwrite.
      if (streams_ && (to_blocked_ || is_full(box))) {
        stream_box(box, next);
      } else {
        copy_box(box, to_ + box.to * move_.element_bytes, to_step_);
      }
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

  void copy_box(const Box& box, char* to, const Index& to_step) const {
    const int64_t bytes = move_.element_bytes, lanes = box.size[0], positions = run_ < 0 ? 1 : box.size[run_];
    Walk walk;
    walk.sums = {box.from, 0, box.channel};
    for (int i = 0; i < move_.rank; ++i) {
      const int axis = from_order_[i];
      if (axis != 0 && axis != run_)
        walk.add(box.size[axis], {from_step_[axis], to_step[axis], move_.axes[axis].channel});
    }
    do {
      const auto [from_at, to_at, channel] = walk.sums;
      const int64_t first = std::max<int64_t>(-channel, 0), end = std::min(move_.channels - channel, lanes);
      Panel target{to + to_at * bytes, to_step[0], run_ < 0 ? 0 : to_step[run_]};
      if (to_blocked_ && end - first < lanes) kernels_.clear(target, lanes, positions);
      if (first >= end) continue;
      target.data += first * to_step[0] * bytes;
      kernels_.copy({from_ + (from_at + first * from_step_[0]) * bytes, from_step_[0], run_ < 0 ? 0 : from_step_[run_]},
                    target, end - first, positions);
    } while (walk.next());
  }

  // Gives the bytes of the box's contiguous pieces in a tensor, and has `walk` visit their offsets.
  int64_t pieces_of(const Box& box, const Order& order, const Index& steps, Walk& walk) const {
    int64_t piece = 1;
    int i = 0;
    for (; i < move_.rank && (steps[order[i]] == piece || box.size[order[i]] == 1); ++i) piece *= box.size[order[i]];
    for (; i < move_.rank; ++i) walk.add(box.size[order[i]], {steps[order[i]], 0, 0});
    return piece * move_.element_bytes;
  }

  void stream_box(const Box& box, const Box& next) const {
    alignas(kLineBytes) std::array<char, kBoxBytes> buffer;
    Index dense{};
    for (int64_t i = 0, step = 1; i < move_.rank; step *= box.size[to_order_[i++]]) dense[to_order_[i]] = step;
    copy_box(box, buffer.data(), dense);

    // The next box's source is fetched as this one leaves, so that memory is read and written at once.
    Walk pieces, ahead;
    const int64_t bytes = pieces_of(box, to_order_, to_step_, pieces);
    const int64_t ahead_bytes = pieces_of(next, from_order_, from_step_, ahead);
    bool fetches = ahead_bytes >= kLineBytes && move_.channels > 0;
    int64_t fetched = 0;
    const char* from = buffer.data();
    do {
      char* to = to_ + (box.to + pieces.sums[0]) * move_.element_bytes;
      for (int64_t done = 0; done < bytes;) {
        const auto past = static_cast<int64_t>(reinterpret_cast<uintptr_t>(to + done) % kLineBytes);
        const int64_t count = std::min(bytes - done, 4 * kLineBytes - past);
        for (int64_t line = 0; fetches && line < count; line += kLineBytes) {
          const auto at = reinterpret_cast<uintptr_t>(from_) + (next.from + ahead.sums[0]) * move_.element_bytes;
          __builtin_prefetch(reinterpret_cast<const void*>(at + fetched), 0, 2);
          if ((fetched += kLineBytes) >= ahead_bytes) fetched = 0, fetches = ahead.next();
        }
        stream(to + done, from + done, count);
        done += count;
      }
      from += bytes;
    } while (pieces.next());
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

// The memory traffic of a large move, dealt out in small shares between the steps that rearrange a box in the cache.
//
// A core has only so many lines in flight, so it keeps up with a plain copy only if it reads, writes and rearranges all
// at once. While one box is put together, the one before it is streamed out and the one after it is prefetched.
#pragma once

#include <algorithm>
#include <cstring>

#include "layout/move.hpp"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace tilefold::layout {

constexpr int64_t kLineBytes = 64;

#if defined(__x86_64__)
constexpr bool kCanStream = true;
inline void stream_line(char* to, const char* from) {
  for (int i = 0; i < 4; ++i)
    _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i, _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + i));
}
inline void finish_streaming() { _mm_sfence(); }
#else
constexpr bool kCanStream = false;  // ARM cores notice by themselves that whole lines are overwritten
inline void stream_line(char* to, const char* from) { std::memcpy(to, from, kLineBytes); }
inline void finish_streaming() {}
#endif

/// Nested loops that keep three sums up to date, the first loop innermost.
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

/// Equally long runs of bytes. The walk's first sum is a run's offset in the tensor, and its second that in a buffer.
struct Runs {
  Walk walk;
  int64_t bytes = 0;  ///< 0 if there is none left
  int64_t done = 0;   ///< of the current one

  void next() {
    done = 0;
    if (!walk.next()) bytes = 0;
  }
};

class Traffic {
 public:
  Traffic(const char* from, char* to) : from_(from), to_(to) {}

  void will_read(const Runs& runs) { reads_ = runs; }

  /// Finishes the earlier writes first.
  void will_write(const Runs& runs, const char* buffer) {
    while (writes_.bytes > 0) write(writes_.bytes);
    writes_ = runs;
    buffer_ = buffer;
  }

  /// Reads and writes about so many bytes each.
  void advance(int64_t bytes) {
    for (; bytes > 0; bytes -= kBurstBytes) {
      read(kBurstBytes);
      write(kBurstBytes);
    }
  }

 private:
  // Short enough for the lines to be on their way together without stalling the core.
  static constexpr int64_t kBurstBytes = 4 * kLineBytes;

  static int64_t past_line(const char* address) {
    return static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) % kLineBytes);
  }

  void read(int64_t bytes) {
    while (bytes > 0 && reads_.bytes > 0) {
      const char* start = from_ + reads_.walk.sums[0];
      int64_t at = reads_.done - past_line(start + reads_.done);
      for (const int64_t end = std::min(reads_.bytes, at + bytes); at < end; at += kLineBytes, bytes -= kLineBytes)
        __builtin_prefetch(start + at, 0, 2);
      reads_.done = at;
      if (at >= reads_.bytes) reads_.next();
    }
  }

  // Whole lines go past the cache, so that the destination is never read.
  void write(int64_t bytes) {
    while (bytes > 0 && writes_.bytes > 0) {
      char* to = to_ + writes_.walk.sums[0];
      const char* from = buffer_ + writes_.walk.sums[1];
      const int64_t length = writes_.bytes;
      int64_t at = writes_.done;
      if (at == 0 && past_line(to) != 0) std::memcpy(to, from, at = std::min(length, kLineBytes - past_line(to)));
      for (; bytes > 0 && at + kLineBytes <= length; at += kLineBytes, bytes -= kLineBytes)
        stream_line(to + at, from + at);
      writes_.done = at;
      if (at + kLineBytes <= length) return;
      if (at < length) std::memcpy(to + at, from + at, length - at), bytes -= length - at;
      writes_.next();
    }
  }

  const char *from_, *buffer_ = nullptr;
  char* to_;
  Runs reads_, writes_;
};

}  // namespace tilefold::layout

// The cache lines that a task will touch next, listed so that its products can prefetch them a few at a time.
//
// Loading a tile and storing one are bursts that wait on memory with the multipliers idle. Spread over the products
// before them, the same traffic is free.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/microkernels/contract.hpp"

namespace tilefold::cpu {

class LineQueue {
 public:
  /// More lines than this would push each other out of the cache before their turn.
  static constexpr int64_t kCapacity = 4096;

  explicit LineQueue(const char** storage) : lines_(storage) {}

  /// Forgets what is listed. What is added next will be dealt out over `work`, in any unit.
  void restart(int64_t work) {
    head_ = end_ = 0;
    work_ = work;
  }

  /// Lists a matrix, unless neither of its axes is contiguous.
  void add(const void* start, int64_t element_bytes, Steps steps, int64_t pixels, int64_t channels) {
    const bool by_channel = steps.channel == 1 && channels > 1;
    if (!by_channel && steps.pixel != 1) return;
    int64_t runs = by_channel ? pixels : channels, length = by_channel ? channels : pixels;
    const int64_t step = by_channel ? steps.pixel : steps.channel;
    if (step == length) length *= runs, runs = 1;
    for (int64_t run = 0; run < runs && end_ < kCapacity; ++run) {
      const char* first = static_cast<const char*>(start) + run * step * element_bytes;
      const auto past = static_cast<int64_t>(reinterpret_cast<uintptr_t>(first) % kLineBytes);
      const int64_t count = std::min((past + length * element_bytes + kLineBytes - 1) / kLineBytes, kCapacity - end_);
      for (int64_t i = 0; i < count; ++i) lines_[end_ + i] = first - past + i * kLineBytes;
      end_ += count;
    }
  }

  /// The share of the lines that falls to `work`, with a range of weights.
  Lookahead take(int64_t work, const float* weights, int64_t weight_count) {
    const int64_t left = end_ - head_, count = left == 0 || work >= work_ ? left : left * work / work_;
    work_ -= work;
    head_ += count;
    return {reinterpret_cast<const char*>(weights), weight_count * int64_t{sizeof(float)}, lines_ + head_ - count,
            count};
  }

 private:
  const char** lines_;
  int64_t head_ = 0, end_ = 0, work_ = 0;
};

}  // namespace tilefold::cpu

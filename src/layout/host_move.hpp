// Runs a Move on the CPU.
#pragma once

#include "layout/move.hpp"

namespace tilefold::layout {

/// A destination of this size would push itself out of the last cache, and is better written past it.
constexpr int64_t kStreamedBytes = 16 << 20;

/// On the executor's threads or, if that is null, on the caller's.
void move_on_host(const Move& move, const void* from, void* to, Executor* executor = nullptr,
                  int64_t streamed_bytes = kStreamedBytes);

}  // namespace tilefold::layout

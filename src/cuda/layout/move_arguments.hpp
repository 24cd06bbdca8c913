// The arguments of move.cu. Both the host compiler and NVRTC read this file.
#pragma once

#include "cuda/device/arguments.hpp"

namespace tilefold::cuda {

constexpr int kMoveThreads = 256, kMostMoveAxes = 8;

/// One digit of a thread's number, and what a step of it adds. Offsets count bytes.
struct ThreadAxis {
  i64 plain, blocked, channel;
  Divisor extent;
  int position;
};

struct MoveArguments {
  char *plain, *blocked;
  i64 plain_lane, plain_position;
  i64 blocked_position;
  i64 first_channel, channels;
  char* plain_end;
  int positions, threads, block_threads, rank;
  ThreadAxis axes[kMostMoveAxes];
};

}  // namespace tilefold::cuda

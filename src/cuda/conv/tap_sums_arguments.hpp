// The arguments of tap_sums.cu. Both the host compiler and NVRTC read this file.
#pragma once

#include "cuda/device/arguments.hpp"

namespace tilefold::cuda {

/// A SummedAxis, and the stride of the given weights along it.
struct TapSumAxis {
  i64 stride;
  int kernel, scale, spacing, taps;
};

struct TapSumArguments {
  Gate gate;
  const void* w;
  void* summed;
  i64 rows;  ///< output channels of all groups, times the summed taps
  i64 group_stride, out_stride, in_stride;
  int out_channels, in_channels;
  int row_threads;  ///< a power of two up to 32
  TapSumAxis axes[3];
};

}  // namespace tilefold::cuda

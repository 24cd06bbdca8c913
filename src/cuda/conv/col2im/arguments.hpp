// The arguments of col2im.cu. Both the host compiler and NVRTC read this file.
#pragma once

#include "cuda/device/arguments.hpp"

namespace tilefold::cuda {

/// One slab. `tensors.x` holds its products, and y and the residual start at its first image.
struct Col2imArguments {
  Tensors tensors;
  int first_input[3], first_output[3], pad[3];
  Divisor extents[3], runs;  ///< of its outputs, and of a pixel's channels
  Divisor pixels;
  u32 threads;
};

}  // namespace tilefold::cuda

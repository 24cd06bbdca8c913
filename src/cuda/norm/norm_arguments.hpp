// The arguments of norm.cu. Both the host compiler and NVRTC read this file.
#pragma once

#include "core/norm/data.hpp"
#include "cuda/device/arguments.hpp"

namespace tilefold::cuda {

constexpr int kNormThreads = 256, kNormResident = 2;

struct NormArguments {
  NormData tensors;
  double* sums;   ///< [sample][channel][part][2]
  float* slopes;  ///< [sample][group][slope, offset]: what dx takes from x
  i64 vectors;    ///< in a sample
  i64 group_elements;
  int batch, channels, groups, group_channels;
  int lanes, block_lanes, lane_blocks;
  int splits, parts;  ///< a channel has a part for each split, and each time that it comes in a row
  int parameter_type;
  float eps;
};

}  // namespace tilefold::cuda

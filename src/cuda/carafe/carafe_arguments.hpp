// The arguments of the CARAFE kernels. Both the host compiler and NVRTC read this file.
#pragma once

#include "cuda/device/arguments.hpp"

namespace tilefold::cuda {

/// In CarafePass's order.
enum { kForward, kInputGradient, kMaskGradient };

/// How a tile moves: 16 bytes of a pixel's channels at a time, two pixels of a 16-bit channel, or single elements.
enum TilePath { kByUnits, kByPairs, kByElements };

struct CarafeTensor {
  void* data;
  i64 n, c, y, x;
};

struct CarafeArguments {
  CarafeTensor x, mask, y, dmask;
  int batch, groups, channels, height, width;  ///< `channels` of one group; the extents of x
  /// A block's index runs over these, fastest first, and then over the batch. A tile's parts are runs of
  /// `part_chunks` chunks of channels or, for the mask gradient, of rows of phases.
  Divisor parts, tile_groups, tile_columns, tile_rows;
  int part_chunks;
};

}  // namespace tilefold::cuda

// The arguments of the backward pass's kernels. Both the host compiler and NVRTC read this file.
// x is the tensor that taps slide over, and y the other one, as in plan/gradient.hpp.
#pragma once

#include "cuda/device/arguments.hpp"

namespace tilefold::cuda {

constexpr int kGradientThreads = 256;

/// Where sums over pixels go: the gradient itself, or one float32 copy of it for each split of the pixels.
struct Destination {
  void* data;
  i64 split, group, out, in, tap[3];
  int narrow;  ///< the elements have the tensors' 16-bit type
  int add;     ///< to what an earlier launch left
};

/// Adds up copies of [group][out][z][y][x][in].
struct SumArguments {
  const float* copies;
  Destination to;
  Divisor in_channels, kernel[3], out_channels;
  int elements, pitch, count;
  int ways;     ///< threads that share the copies of one element
  int vectors;  ///< four elements that start at a multiple of 4 are one aligned store
  /// If the weights have their taps innermost, a block takes all taps of `turned` input channels, and turns them.
  int turned;
  Divisor taps;
  i64 tap_stride;
};

struct GradientTensors {
  const void *x, *y;
  Strides x_strides, y_strides;
  int batch, in[3], out[3], pad[3];
};

struct GatheredGradientArguments {
  GradientTensors tensors;
  Destination to;
  Divisor out[3], row_tiles, column_tiles, groups;
  int pixels, splits;
};

struct DirectGradientArguments {
  GradientTensors tensors;
  Destination to;
  Divisor patches[3], pair_blocks;
  int pairs, patch_count, splits;
};

struct GeneralGradientArguments {
  const void *x, *y;
  Strides x_strides, y_strides;
  Destination to;
  i64 batch, groups, in_channels, out_channels, in[3], out[3], kernel[3], stride[3], dilation[3], pad[3];
};

/// gradient_mend.cu takes the weights of one tap in tiles of at most kMendedSide channels of each tensor, and sums a
/// quarter of a tile at a time.
constexpr int kMendedSide = 16, kMendedPart = kMendedSide / 2;
static_assert(kMendedSide * kMendedSide == kGradientThreads);

struct MendArguments {
  GeneralGradientArguments layer;
  Divisor in_tiles, out_tiles, kernel[3];
  Divisor side;  ///< the most channels that one group has in a tile
  int merged;    ///< groups in a tile
  u32 tiles;
};

/// Its shared memory.
struct MendScratch {
  float shares[kGradientThreads / 32][4][kMendedPart * kMendedPart];  ///< of each warp, for each lane of a quad
  u32 suspects[kGradientThreads / kMendedSide], found;
};

// These tables travel as kernel arguments, which may take 4 KiB in all.
constexpr int kMaxRowClasses = 64, kMaxRowBlocks = 192, kMaxAtoms = 512, kMaxBoxes = 128, kMaxPixelSteps = 32;
/// The most units of one box that a thread copies, where there is no TMA.
constexpr int kMaxCopiedUnitsOfX = 24, kMaxCopiedUnitsOfY = 12;
constexpr int kTurnedStages = 2;
constexpr int kAtomTapBits = 12, kNoAtom = 0xffff;

/// One load of x: a window of pixels for one chunk of channels.
struct Box {
  short origin[3], channel;
};

struct GradientBoxMaps {
  BoxMap x, y;
};

struct HaloGradientArguments {
  Destination to;
  Divisor classes, column_tiles, row_tiles, bundles, tiles[3], kernel[3], group_in;
  int bundle_groups, groups, group_out, tile_channels;
  int splits, tile_count, round_tiles, tile[4], step[3], pad[3], images_inner;
  int stores_runs;  ///< the 16 rows of a warp are 32 aligned bytes of the gradient
  int stages, stage_bytes, box_pitch, box_bytes, y_start, y_bytes, step_count;
  u8 first_box[kMaxRowClasses + 1];
  Box boxes[kMaxBoxes];
  // Offsets within a stage and pitches count 16 bytes.
  u32 blocks[kMaxRowBlocks];  ///< the pitch of its atoms << 16 | the first one's offset
  u32 steps[kMaxPixelSteps];  ///< the pitch of its octets << 16 | the first one's offset
  u16 atoms[kMaxAtoms];       ///< chunk << kAtomTapBits | tap, for each block in turn
};

/// A tensor as channels and up to four axes of pixels, innermost first.
struct SlopeStrides {
  i64 channel, pixel[4];
};

struct SlopeArguments {
  const void *gradient, *saved;
  void* result;
  SlopeStrides gradient_strides, saved_strides, result_strides;
  Destination to;
  Divisor extents[3], channel_blocks;
  i64 wide_extents[3], pixels, channels;
  int channel_lanes, splits;
  float scale, alpha, beta;
};

}  // namespace tilefold::cuda

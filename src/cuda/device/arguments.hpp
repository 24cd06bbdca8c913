// The kernels' arguments. Both the host compiler and NVRTC read this file, so it includes no standard header.
// Arrays of three run over z, y, x; arrays of four over n, z, y, x.
#pragma once

#include "cuda/device/formats.hpp"

namespace tilefold::cuda {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

/// Division of numbers below 2^31 as a multiply and a shift.
struct Divisor {
  u32 value, multiplier, shift;
};

struct Strides {
  i64 n, c, z, y, x;
  i64 block = 0;  ///< between blocks of channels, if the tensor has them
};

struct Tensors {
  const void* x;
  const char* packed;  ///< null if the kernel reads the weights and the bias as they are given
  const void* bias;
  const void* residual;
  void* y;
  Strides x_strides, residual_strides, y_strides;
  int batch, in[3], out[3];
  int shift[3];  ///< phase r of position q is output q * step + r - shift
  float input_slope, scale, alpha, beta;
  // Of a quantised layer.
  u32 x_padding;   ///< x's zero point in each byte
  float x_origin;  ///< 2^23 plus x's zero point, counted from the least value of its type
  float low;       ///< the output's least value, less its zero point
  int high, y_zero_point;
  i64 tail[10];  ///< the addresses and numbers of tail.cuh
};

struct Geometry {
  int kernel[3], stride[3], dilation[3];
  i64 pad[3];
};

/// Where a tensor's samples lie: a grid of units, innermost axis first. A dense tensor has one axis.
struct Sampled {
  const char* data;  ///< null if there is no such tensor
  int unit_bytes, axes;
  u32 extent[6];
  i64 stride_bytes[6];
};

/// Behind a fingerprint, a kernel runs in at most kGatedBlocks blocks of kGatedThreads threads. More would
/// repack sooner, but each keeps a multiprocessor from starting on the convolution.
constexpr int kGatedBlocks = 4, kGatedThreads = 512;

/// What fingerprint.cuh needs to tell whether weights have changed.
struct Gate {
  u32* seen;           ///< a fingerprint for each block; null to do the work whatever the tensors hold
  Sampled tensors[4];  ///< the weights, then the bias, the scales and the zero points
};

/// The caller's weights and bias, and where they go.
struct WeightSource {
  Gate gate;
  const void* w;
  const void* bias;
  char* packed;
  i64 group_stride, out_stride, in_stride, stride[3], bias_stride;
  int type, bias_type;
  const float* scale;
  i64 scale_stride;
  // Of a quantised layer.
  const void* zero_point;
  i64 zero_point_stride;
  float x_scale, y_scale;
  int x_zero_point;
};

// The tables below travel as kernel arguments, which may take 4 KiB in all.
constexpr int kMaxListedTiles = 128, kMaxClasses = 32, kMaxSlots = 352, kMaxWindows = 64, kMaxPanels = 4,
              kMaxBlocks = 12;

/// Column tiles that read the same taps form a class. Not filled if there is only one.
struct TileClasses {
  u8 of_tile[kMaxListedTiles];
  u16 slots_before[kMaxListedTiles];  ///< in the packed weights of one group
};

/// One panel's weights for one input offset.
struct alignas(8) Slot {
  short offset[3];
  u8 panel;
  u8 part;  ///< of a weight that 8 bits cannot hold
};

/// A weight less its zero point takes 9 bits, and is multiplied as the sum of this many int8 values.
constexpr int kWeightParts = 3;

struct SlotTable {
  TileClasses classes;
  u16 first[kMaxClasses + 1];
  Slot slots[kMaxSlots];
};

/// What lies closest together in the caller's weights: taps and then either kind of channel, or the channels
/// themselves. With kInputRuns, 16 bytes of input channels are one aligned load.
enum WeightOrder { kTapsThenOutputs, kTapsThenInputs, kOutputs, kInputs, kInputRuns };

struct PackArguments {
  WeightSource source;
  int lead[3];  ///< the padding, less the shift
  int order;
  int dense_filters;  ///< each output channel has its weights in one run of aligned units
  u32 threads;        ///< of `pack`, if each did one piece of the work
  SlotTable table;
};

struct TiledArguments {
  Tensors tensors;
  Divisor positions[3];
  SlotTable table;
};

/// What stands for a tensor map where there is no TMA: see box_copier.cuh. The first axis counts units of 16 bytes.
struct BoxMap {
  struct Axis {
    i64 stride_bytes;
    int extent, span;  ///< of the tensor, and of what a box covers of it
    Divisor box, step;
    u32 pitch_units;  ///< between a box's neighbours
    int shift;        ///< of its field in a place
  };

  const char* data;
  Axis axes[5];
  u32 guards;
  int units;
};

/// The most units of one box that a thread of the halo kernel copies.
constexpr int kMaxCopiedUnits = 32;

/// The start of the halo kernel's shared memory: its barriers, then a place for each turning warp to drop pixels.
constexpr int kMaxStages = 16, kBarrierBytes = 1024, kWarpBinBytes = 512, kBinBytes = kWarpBinBytes * 8;

/// The raw units that a warp turns in one go.
constexpr int kUnitsInTurn = 3;

/// One box of input, and the steps that read it: panel p's are [bounds[p], bounds[p + 1]).
struct Window {
  short origin[3];
  u16 bounds[kMaxPanels + 1];
};

struct HaloArguments {
  Tensors tensors;
  void* partial_sums;
  const float* scales;  ///< in fp8, one for each pixel of x
  Strides scale_strides;
  int scales_in_stage;  ///< bytes
  int items;            ///< pixel tiles times column tiles times splits
  Divisor splits, rotation, tiles[3];
  int chunks_per_split;
  int tile[4];
  /// A stage's rows run over [n / inner_images][z][y][x][n % inner_images].
  Divisor inner_images, box[3], rows;
  int copies, copy_rows;  ///< TMA copies at most 256 pixels along x at a time
  int blocks_between_images;
  int block_row[kMaxBlocks], octet_pitch;
  Divisor stages;
  int stage_bytes, weight_stages;
  int given_tap_stride;  ///< in elements of weights that are not packed
  int raw_stages, raw_bytes;
  int raw_units;  ///< of 16 bytes, in one channel of one line of a raw stage
  Divisor turns_in_line;
  int turns;
  TileClasses classes;
  u16 first_window[kMaxClasses + 1], slot_count[kMaxClasses];
  Window windows[kMaxWindows];
  u32 steps[kMaxSlots];  ///< slot << 16 | the tap's offset in the stage / 16 bytes
};

struct RelayoutArguments {
  Tensors tensors;
  void* copy;
  i64 scales_at;  ///< bytes into the copy, in fp8
  Divisor extents[3];
  int pixels;
};

struct DirectArguments {
  Tensors tensors;
  Divisor tiles[3];
  int threads;
};

struct BandedArguments {
  Tensors tensors;
  Divisor tiles[3];
  u32 tile_count;
};

/// In the banded kernel's shared memory, for one pair of channels: a plane of pixels, and all planes.
constexpr int banded_plane_words(int pixels) { return (pixels + 15) / 32 * 32 + 16; }
constexpr int banded_pair_words(int planes, int pixels) { return planes * banded_plane_words(pixels) + 4; }

struct GeneralArguments {
  Tensors tensors;
  Geometry geometry;
  i64 groups, in_channels, out_channels;
  int segment;  ///< a multiple of 32
  /// On a sparse axis, each input reaches `span` adjacent outputs, and those alone are visited. Elsewhere it is 0.
  int span[3];
  i64 visited[3];
  int fill_step;  ///< along x, between the outputs of one thread of `fill`
};

}  // namespace tilefold::cuda

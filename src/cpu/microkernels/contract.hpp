// The contract between the portable drivers and the code that is compiled once per instruction set.
//
// Microkernels neither allocate nor start threads, and touch only the elements that their arguments name. Each output
// element is the result of the same operations in the same order wherever it lies in a tile, which is why results do
// not depend on the tiling or the thread count. Offsets and steps count elements.
//
// This header holds plain data alone. An inline function here would be compiled for AVX-512 too, and the linker would
// be free to keep that copy for everyone.
#pragma once

#include <cstdint>

#include "cpu/microkernels/pointwise_contract.hpp"
#include "cpu/microkernels/product_contract.hpp"
#include "tilefold/options.hpp"

namespace tilefold::cpu {

/// Element (pixel, channel) of a matrix lies at `pixel * steps.pixel + channel * steps.channel`.
struct Steps {
  int64_t pixel;
  int64_t channel;
};

/// tile = activation(source), in float. One of the tile's steps is 1.
struct LoadArgs {
  DType dtype;
  const void* source;
  Steps source_steps;
  float* tile;
  Steps tile_steps;
  int64_t pixels;
  int64_t channels;
  Activation activation;
};

/// y = activation(scale * (tile + residual)), rounded once. One of the tile's steps is 1.
struct StoreArgs {
  DType dtype;
  const float* tile;
  Steps tile_steps;
  void* y;
  Steps y_steps;
  const void* residual;  ///< null if there is none
  Steps residual_steps;
  int64_t pixels;
  int64_t channels;
  float scale;
  Activation activation;
};

/// A blocked tensor, for loads and stores of whole vectors of channels that are contiguous in the tile and in a block.
struct Blocks {
  int64_t lanes, first_lane;  ///< of a block, and where the first channel lies in its own; whole half vectors
  int64_t step;
};

/// Transposes a stack of matrices, and sends each row where a table says. Vector v of a row has
/// `places[v * rows + row]`, and is written whole, with zeros past the last column:
///   place.to[layer * place.step + lane] = source[layer * layer_step + (v * lanes + lane) * column_step + row]
struct DealArgs {
  struct Place {
    float* to;  ///< null for a row that is read but not wanted
    int64_t step;
  };
  DType dtype;
  const void* source;
  int64_t layers, layer_step;
  int64_t columns, column_step;
  int64_t rows;
  const Place* places;
};

/// Taps that read neighbouring pixels, so that one load serves them all.
struct TapRun {
  int64_t offset;
  int64_t taps;  ///< 1 to kLongestRun
};
constexpr int kLongestRun = 5;

/// Channels that do not mix, along a row of pixels. For channel j, with the runs' taps numbered k, and t within a run:
///   c[i * c_step + j] = addend[i * addend_step + j] +
///                       sum of a[offset + (i + t) * a_step + j] * b[j / lanes][k][j % lanes]
struct LanewiseArgs {
  const float* a;
  int64_t a_step;
  int64_t pixels;
  int64_t channels;
  const TapRun* runs;
  int64_t run_count;
  const float* b;
  int64_t b_step;  ///< between vectors of channels
  const float* addend;
  int64_t addend_step;
  float* c;
  int64_t c_step;
  Bounds bounds;
};

/// For each pixel, `copies` vectors: to[pixel * to_step + copy * lanes + lane] = from[pixel * from_step + index[lane] +
/// copy]. The indices rise, and `from` has a vector's slack after it.
struct SpreadArgs {
  const float* from;
  int64_t from_step;
  const int32_t* index;
  int64_t copies;
  int64_t pixels;
  float* to;
  int64_t to_step;
};

/// to[i * to_step + j] += from[i * from_step + j], row after row, since the rows of `to` may overlap.
struct AccumulateArgs {
  const float* from;
  int64_t from_step;
  float* to;
  int64_t to_step;
  int64_t rows;
  int64_t columns;
};

/// The bits of a float's magnitude. They order as magnitudes do, with NaN above infinity.
using Peak = int32_t;

/// Raises each of `peaks` to `scale` times the largest magnitude in one row of a matrix. `peaks` has a vector's slack
/// after it.
struct PeakArgs {
  const float* from;
  int64_t step, rows, columns;
  Peak* peaks = nullptr;
  float scale = 1;
  int64_t blocks = 1, block_step = 0;  ///< a row may go on in further blocks of `columns`
  Peak* column_peaks = nullptr;        ///< if given, the same for each column, over all blocks
};

/// With p the largest of `from[offsets[k] + i]`, raises `highest[i]` to p and lowers `lowest[i]` to p, in whole
/// vectors.
struct WindowPeakArgs {
  const Peak* from;
  const int64_t* offsets;
  int64_t taps, length;
  Peak* highest;
  Peak* lowest;  ///< may be null
};

/// Of a tile, whose outputs round differently in each half of each axis.
constexpr int kCorners = 8;

struct FilterSurvey {
  float magnitudes, squares;  ///< summed over the weights
  float gained_squares;       ///< with each tap's times its gain, at the worst corner
  float tap_squares;          ///< of each tap's sum over the inputs
  float largest;              ///< magnitude
  float least;                ///< weight, or 0
};

/// The rows of a tally, which has a column for each filter. From `kTapRows` on, each tap has its sum and its squares.
enum TallyRow { kMagnitudeRow, kLargestRow, kLeastRow, kTapRows };

/// Adds part of a panel that lies as [in][tap][column], with whole vectors of columns, to a tally that started as
/// zeros.
struct TallyArgs {
  const float* from;
  int64_t ins, taps, columns;
  float* tally;
};

/// Sums up each column of some tallies that follow each other.
struct SurveyArgs {
  const float* from;
  int64_t tallies, taps, columns;
  const float* gains;  ///< [tap][corner]
  FilterSurvey* filters;
};

/// Products of whole vectors, lane by lane. For each tap t:
///   sums[t * sums_step + lane] += sum over k of x[taps[t] + steps[k] + lane] * y[k * y_step + lane]
struct CorrelateArgs {
  const float* x;
  const int64_t* taps;
  int64_t tap_count;
  const int64_t* steps;
  int64_t depth;
  const float* y;
  int64_t y_step;
  float* sums;
  int64_t sums_step;
};

/// result = scale * gradient * activation'(saved) for `count` contiguous floats, by the rules of `Slope`.
struct SlopeLineArgs {
  const float* gradient;
  const float* saved;  ///< read even with no activation
  float* result;       ///< may be `gradient`
  int64_t count;
  Activation activation;
  bool saved_is_output;
  float scale;
};

/// CARAFE along a run of source pixels, each with a window of `rows` x `columns` taps and a block of phases.
/// `blend` sums weight * window over the taps into the outputs. `correlate` adds, to each weight, the sum of
/// output * window over the channels. Channels are contiguous.
struct WindowArgs {
  const float* window;
  int64_t window_row, window_pixel;
  float* weights;
  int64_t weight_pixel, weight_phase_row, weight_phase, weight_row, weight_column;
  float* outputs;
  int64_t output_pixel, output_phase_row, output_phase;
  int64_t pixels, phase_rows, phase_columns, rows, columns, channels;
  bool accumulate;  ///< `blend` adds to the outputs
};

struct Microkernels {
  const char* name;
  int lanes;            ///< floats in a vector
  ProductKernels dot;   ///< of float32
  ProductKernels dots;  ///< the same for few columns, with vectors along the sum
  void (*load)(const LoadArgs&);
  void (*store)(const StoreArgs&);
  void (*load_blocks)(const LoadArgs&, Blocks);
  void (*store_blocks)(const StoreArgs&, Blocks y, Blocks residual);
  void (*deal)(const DealArgs&);
  void (*multiply_lanewise)(const LanewiseArgs&);
  void (*spread)(const SpreadArgs&);
  void (*accumulate)(const AccumulateArgs&);
  void (*row_peaks)(const PeakArgs&);
  void (*row_squares)(const PeakArgs&);  ///< adds the sum of squares instead, unscaled
  void (*window_peaks)(const WindowPeakArgs&);
  void (*tally)(const TallyArgs&);
  void (*survey)(const SurveyArgs&);
  void (*correlate_taps)(const CorrelateArgs&);
  void (*slope)(const SlopeLineArgs&);
  void (*blend)(const WindowArgs&);
  void (*correlate)(const WindowArgs&);
  void (*softmax)(float* rows, int64_t count, int64_t length);  ///< in place, on contiguous rows
  PointwiseKernels pointwise;
};

/// Only those of the architecture are defined. `supported_isas` says which may be called.
extern const Microkernels kAvx512, kAvx2, kNeon, kPortable;

}  // namespace tilefold::cpu

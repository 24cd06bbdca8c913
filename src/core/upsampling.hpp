// Nearest upsampling followed by a convolution, as one transposed convolution.
//
// Upsampling by s repeats x[i] at s positions, and tap j carries each to an output. So x[i] reaches the outputs
// i*s + (k-1-j)*dilation + r - ((k-1)*dilation - pad) for r in [0, s): a transposed convolution at stride s, each of
// whose taps is the sum of those flipped taps that land on it. For k = 3 and s = 2 those are w2, w2+w1, w1+w0 and w0.
//
// A dilation above the scale, or a padding wider than the kernel reaches, would leave taps with no terms, whose zeros
// would carry a NaN to outputs that do not read it. Such a layer is a plain convolution of an upsampled copy of x.
#pragma once

#include "core/problem.hpp"

namespace tilefold {

/// 1 on each axis that is not upsampled.
Index3 upsampling_scales(const ConvOptions& options, int rank);
bool upsamples(const ConvOptions& options);

/// Summed tap t is the sum of the given taps `kernel - 1 - f` with t - f * spacing in [0, scale).
struct SummedAxis {
  int64_t kernel = 1;
  int64_t scale = 1;
  int64_t spacing = 1;
  int64_t taps = 1;
};

/// From the given weights to the summed ones, which are dense, as [group][out][z][y][x][in].
struct TapSums {
  Weights given;
  int64_t groups = 1, out_channels = 1, in_channels = 1;
  std::array<SummedAxis, kAxes> axes;
  DType dtype;  ///< of the summed weights. The CPU has no products of float16, and so rounds none to that.

  [[nodiscard]] int64_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  [[nodiscard]] int64_t elements() const { return groups * out_channels * taps() * in_channels; }
};

/// `make_problem` as the definition has it: where x is upsampled, `Axis::in` is the upsampled extent, and position p
/// of the input lies at p / scale in x.
Problem make_defining_problem(Operator op, const ConvTensors& tensors, const ConvOptions& options);

/// Throws if the summed weights would be past the limits of a tensor.
TapSums tap_sums_of(const Problem& defining, const Index3& scales);

/// Whether every summed tap would have a term.
bool can_sum_taps(const Problem& defining, const Index3& scales);

/// The channels of the upsampled copy come in runs of this many, which are x's blocks if it has any.
int64_t repeated_lanes(const Problem& defining);

/// The transposed convolution of x with the summed weights, or else the convolution of a channels-last upsampled copy.
Problem without_upsampling(const Problem& defining, const Index3& scales);

}  // namespace tilefold

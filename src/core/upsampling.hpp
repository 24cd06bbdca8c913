// Nearest upsampling followed by a convolution, as one transposed convolution.
//
// Upsampling by s repeats x[i] at s positions, and tap j carries each to an output. So x[i] reaches the outputs
// i*s + (k-1-j)*dilation + r - ((k-1)*dilation - pad) for r in [0, s): a transposed convolution at stride s, each of
// whose taps is the sum of those flipped taps that land on it. For k = 3 and s = 2 those are w2, w2+w1, w1+w0 and w0.
#pragma once

#include "core/problem.hpp"

namespace tilefold {

/// 1 on each axis that is not upsampled.
Index3 upsampling_scales(const ConvOptions& options, int rank);
bool upsamples(const ConvOptions& options);

/// Summed tap t is the sum of the given taps `kernel - 1 - f` with t - zeros - f * spacing in [0, scale).
struct SummedAxis {
  int64_t kernel = 1;
  int64_t scale = 1;
  int64_t spacing = 1;
  int64_t zeros = 0;  ///< leading taps with no terms, where the padding is wider than the kernel reaches
  int64_t taps = 1;
};

/// From the given weights to the summed ones, which are dense in their type, as [group][out][z][y][x][in].
struct TapSums {
  Weights given;
  int64_t groups = 1, out_channels = 1, in_channels = 1;
  std::array<SummedAxis, kAxes> axes;

  [[nodiscard]] int64_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  [[nodiscard]] int64_t elements() const { return groups * out_channels * taps() * in_channels; }
};

/// `make_problem` as the definition has it: where x is upsampled, `Axis::in` is the upsampled extent, and position p
/// of the input lies at p / scale in x.
Problem make_defining_problem(Operator op, const ConvTensors& tensors, const ConvOptions& options);

/// Throws if the summed weights would be past the limits of a tensor.
TapSums tap_sums_of(const Problem& defining, const Index3& scales);

/// The transposed convolution of x with the summed weights.
Problem as_transposed(const Problem& defining, const Index3& scales);

}  // namespace tilefold

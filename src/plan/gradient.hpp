// The interface between the backward pass and the two kinds of kernel that it needs besides the forward ones.
#pragma once

#include "plan/algorithm.hpp"

namespace tilefold {

/// A weight gradient is told as the Problem of a convolution, never transposed, that has no epilogue and no blocks:
///   w[group][out][in][j] = sum over n and o of y[n][group][out][o] * x[n][group][in][o*stride + j*dilation - pad]
/// x and y are read, and w is written, in their type or in float32. For a transposed layer, x is its dy and y its x.
/// Since y is only read, its strides too may be zero or negative.
struct WeightGradientArgs {
  const void* x;
  const void* y;
  void* w;
  void* workspace;
  Context context;  ///< on the CPU the executor is never null, and the result must not depend on its concurrency
};

/// A gradient passed back through an activation, and summed for the bias:
///   result = scale * gradient * activation'(saved)        sum[channel] = the sum of the unrounded results
/// Where the slope of relu, clamp or hardswish is 0, the result is 0 whatever the gradient is. A NaN in `saved` does
/// not count as such a place. At a kink, the slope is PyTorch's.
struct Slope {
  Device device;
  int64_t batch = 0;
  int64_t channels = 0;
  Index3 extent{1, 1, 1};
  Operand gradient, saved, result;  ///< of one type, and not blocked; `saved` counts only with an activation
  Activation activation;            ///< relu6 arrives as a clamp
  bool saved_is_output = false;     ///< whether `saved` is the activation's output rather than its input
  float scale = 1;
  bool has_result = false;
  bool has_sum = false;
  DType sum_dtype = DType::float32;
  int64_t sum_stride = 1;
};

struct SlopeArgs {
  const void* gradient;
  const void* saved;
  void* result;  ///< may equal `gradient`
  void* sum;
  void* workspace;
  Context context;
};

/// Nothing is packed. For an empty batch these write zeros to what they sum.
template <class Args>
using GradientKernel = BasicKernel<Args>;
using WeightGradientKernel = GradientKernel<WeightGradientArgs>;
using SlopeKernel = GradientKernel<SlopeArgs>;

template <>
struct PassOf<WeightGradientKernel> {
  using Problem = tilefold::Problem;
  static constexpr const char* kSubject = "weight gradient";
  static constexpr bool kRunsEmptyBatch = true;
};

using WeightGradientOffer = OfferOf<WeightGradientKernel>;
/// Its name begins with "wgrad:". A last resort never declines, and needs no workspace.
using WeightGradientAlgorithm = AlgorithmOf<WeightGradientKernel>;
using WeightGradientList = AlgorithmsOf<WeightGradientKernel>;

}  // namespace tilefold
